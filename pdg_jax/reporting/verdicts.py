"""What the scores of one set of images show: whether they beat chance, and whether they fall below another set's."""

import math
from dataclasses import dataclass, replace
from typing import Any

from pdg_jax.scoring.bootstrap import clopper_pearson
from pdg_jax.store.records import Block, Intervals, Results

# Guessing gets five out of five right more often than a 95% interval allows, so fewer than six show nothing.
FEWEST_UNITS = 6
# A drop is worth acting on if it is this large, as well as beyond the margin of error.
LARGE_DROP = 0.05
NORMAL_QUANTILE = 1.96


@dataclass(frozen=True)
class Measured:
    """A block of `results.json`, with its bootstrap's intervals."""

    name: str
    block: Block
    intervals: Intervals
    # The number of independent samples: groups, or else images.
    units: int
    # What the block counts.
    noun: str = "image"

    @classmethod
    def validation_of(cls, summary: dict[str, Any]) -> "Measured | None":
        """From `Results.to_json` or `Stored.source_summary`, which share these keys."""
        block = summary["validation"]
        if not block:
            return None
        units = (summary.get("validation_by_group") or block)["n"]
        return cls("source validation", block, summary["validation_intervals"] or {}, units)

    @classmethod
    def target_of(cls, results: Results, name: str) -> "Measured":
        block = results.targets[name]
        return cls(name, block, results.target_intervals[name], results.targets_by_group.get(name, block)["n"])

    @classmethod
    def by_group(cls, results: Results, target: str | None) -> "Measured | None":
        """Of a target, or else of source validation. None unless the model's decision is for groups."""
        block = results.validation_by_group if target is None else results.targets_by_group.get(target)
        intervals = (
            results.validation_intervals_by_group if target is None else results.target_intervals_by_group.get(target)
        )
        if results.calibration.decision != "group" or not block:
            return None
        return cls("source validation" if target is None else target, block, intervals or {}, block["n"], "group")

    def has(self, score: str) -> bool:
        return self.block.get(score) is not None

    @property
    def too_few(self) -> bool:
        return self.units < FEWEST_UNITS

    @property
    def one_class(self) -> bool:
        return self.block.get("majority_rate") == 1

    def interval(self, score: str) -> list[float] | None:
        """None with too few units, or with a single image of the rarer class.

        A bootstrap interval has no width if every resample gave the same score. It is dropped, but an accuracy
        of 0 or 1 gets the exact interval in its place.
        """
        interval = self.intervals.get(score)
        one_rare_image = round(self.block["n"] * (1 - (self.block.get("majority_rate") or 0))) == 1
        if self.too_few or not interval or (one_rare_image and score != "accuracy"):
            return None
        if interval[0] < interval[1]:
            return interval
        exact = score == "accuracy" and self.block[score] in (0, 1)
        return clopper_pearson(self.block[score], self.units) if exact else None

    def margins(self, score: str) -> tuple[float, float]:
        """Below and above the score. An accuracy with no interval has those of a proportion of the units."""
        value = self.block[score]
        interval = self.interval(score) or clopper_pearson(value, self.units)
        return max(value - interval[0], 0), max(interval[1] - value, 0)

    def has_margins(self, score: str) -> bool:
        """Only accuracy is a share of all the images. Any other score may rest on one image of a rare class."""
        return not self.too_few and (score == "accuracy" or self.interval(score) is not None)

    def differs_from(self, other: "Measured", score: str) -> bool:
        """By Newcombe's interval for the difference of two independent scores."""
        if not (self.has_margins(score) and other.has_margins(score)):
            return False
        lower, higher = sorted((self, other), key=lambda each: each.block[score])
        margin = math.hypot(lower.margins(score)[1], higher.margins(score)[0])
        return higher.block[score] - lower.block[score] > margin

    def well_below(self, other: "Measured | None", score: str) -> bool:
        if other is None or not (self.has(score) and other.has(score)):
            return False
        return other.block[score] - self.block[score] >= LARGE_DROP and self.differs_from(other, score)

    def chance(self, score: str) -> float:
        """The score of the majority-class baseline."""
        return {"accuracy": self.block["majority_rate"], "auc": 0.5, "kappa": 0.0}[score]

    def against_chance(self, score: str) -> int:
        """1 if the score is shown to be above chance, -1 if below, and otherwise 0.

        The interval must exclude chance. Some scores have none, and a bootstrap's can be too narrow for a rare
        class, so the score must also be further from chance than guessing would often take it.
        """
        interval, chance, majority = self.interval(score), self.chance(score), self.block["majority_rate"]
        count, variance = self.block["n"] if interval else self.units, majority * (1 - majority)
        # Of a binomial share, of Mann and Whitney's statistic, and of a correlation, for random guesses.
        by_guessing = {"accuracy": variance, "auc": 1 / (12 * variance), "kappa": 1}[score] / count
        if score == "auc" and "labels" in self.block:
            # That of the mean over the labels that are scored.
            shares = [(each["majority_rate"], each["n"]) for each in self.block["labels"].values() if each.get("auc")]
            by_guessing = sum(1 / (12 * share * (1 - share) * n) for share, n in shares) / max(len(shares), 1) ** 2
        distance = self.block[score] - chance
        includes_chance = interval and interval[0] <= chance <= interval[1]
        if self.too_few or includes_chance or abs(distance) <= NORMAL_QUANTILE * math.sqrt(by_guessing):
            return 0
        return 1 if distance > 0 else -1

    def verdicts(self, with_kappa: bool) -> dict[str, int]:
        """`against_chance` for each score that has a known value at chance. None has, where there is one class."""
        if self.one_class or not self.has("majority_rate"):
            return {}
        scores = ("accuracy", "auc", "kappa") if with_kappa else ("accuracy", "auc")
        return {score: self.against_chance(score) for score in scores if self.has(score)}

    @property
    def too_imbalanced(self) -> bool:
        """Whether so many images are of one class that even perfect predictions would not beat chance."""
        perfect = self.block | {score: 1.0 for score in ("accuracy", "auc") if self.has(score)}
        verdicts = replace(self, block=perfect, intervals={"accuracy": [1.0, 1.0]}).verdicts(with_kappa=False)
        return bool(verdicts) and 1 not in verdicts.values()
