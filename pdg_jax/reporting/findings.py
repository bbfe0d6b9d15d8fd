"""How a model does on one set of images, in plain sentences. A run's summary and a sweep's are made of these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pdg_jax.errors import listing
from pdg_jax.reporting.verdicts import LARGE_DROP, Measured
from pdg_jax.scoring.metrics import COUNTS
from pdg_jax.scoring.score_tables import SCORES
from pdg_jax.store.records import Results
from pdg_jax.store.run import Run
from pdg_jax.urls import as_urls

# More targets than this are summarised together, and only the worst is described in full.
MOST_DESCRIBED = 4
BASELINE = "the majority-class baseline"


def figure(score: str, value: float) -> str:
    """On the tables' scale of 100. AUC and kappa are not shares of the images, so they have no percent sign."""
    return f"{100 * value:z.1f}" + ("" if score in ("auc", "positive_auc", "kappa") else "%")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def in_words(names: Sequence[str]) -> str:
    """`a, b and c`, or the first few and a count of the rest."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if 1 < len(names) <= 8 else listing(names)


def with_command(advice: str, command: str) -> str:
    """The command has an indented line of its own, which a page sets as code."""
    return f"{advice}:\n  pdg-jax {as_urls(command)}"


@dataclass(frozen=True)
class Finding:
    """A model's scores on a target, beside those on source validation; or on source validation alone."""

    measured: Measured
    validation: Measured | None
    metric: str
    with_kappa: bool
    # The sensitivity that the threshold was set for; 0 if none was asked; None if no class was named as positive.
    sensitivity: float | None
    # Whether `Measured.units` is the exact number of groups.
    groups_are_exact: bool
    # The classes that the threshold is for, if they are known.
    positive: Sequence[str] = ()
    # False for the test part of a domain that trained or validated the model.
    new_site: bool = True
    # Whether a threshold decides the predictions. Accuracy then says little, and is not judged.
    decided: bool = False

    @classmethod
    def of(cls, run: Run, results: Results, target: str | None, by_image: bool = False) -> "Finding":
        """It is of groups where the model decides for those, unless it is to be `by_image`."""
        validation = Measured.validation_of(results.to_json())
        measured = validation if target is None else Measured.target_of(results, target)
        if not by_image and (groups := Measured.by_group(results, target)):
            measured, validation = groups, Measured.by_group(results, None)
        assert measured
        thresholded = run.task.positive and results.calibration.threshold is not None
        used = {f"{name}:test" for name in run.sources} | (set(results.validation_domains) - set(run.sources))
        return cls(
            measured,
            None if target is None else validation,
            results.metric,
            results.metric == "kappa" or bool(results.calibration.grade_rule),
            run.task.sensitivity if thresholded else None,
            results.group_rule is not None,
            results.calibration.positive_classes if thresholded else (),
            new_site=target is not None and target not in used,
            decided=results.calibration.decision is not None,
        )

    @property
    def name(self) -> str:
        return self.measured.name

    @property
    def leading(self) -> str:
        """The run's metric, but ROC-AUC in place of the accuracy of a threshold."""
        ranking = "positive_auc" if self.measured.has("positive_auc") else "auc"
        return ranking if self.decided and self.metric == "accuracy" and self.measured.has(ranking) else self.metric

    @property
    def score(self) -> str:
        """The score to lead with. Among images of one class, only accuracy means what it says."""
        usable = self.measured.has(self.leading) and not self.measured.one_class
        return self.leading if usable or not self.measured.has("accuracy") else "accuracy"

    @property
    def value(self) -> float:
        return self.measured.block[self.score]

    @property
    def verdicts(self) -> dict[str, int]:
        found = self.measured.verdicts(self.with_kappa)
        return {
            score: each
            for score, each in found.items()
            if not (self.decided and score == "accuracy" and "auc" in found)
        }

    @property
    def beats_chance(self) -> bool:
        return 1 in self.verdicts.values()

    @property
    def cannot_be_judged(self) -> bool:
        here = self.measured
        return here.too_few or here.one_class or (here.too_imbalanced and not self.beats_chance)

    @property
    def at_chance(self) -> bool:
        """Whether there were enough images to show some skill, and no score showed any."""
        return bool(self.verdicts) and not self.beats_chance and not self.cannot_be_judged

    @property
    def _reference(self) -> Measured | None:
        """Source validation, if the leading score can be compared with it."""
        other = self.validation
        return other if other and other.has(self.score) and not (other.one_class or self.measured.one_class) else None

    @property
    def dropped(self) -> bool:
        """Accuracy decides where the leading score has no margin of error, as a perfect ROC-AUC has none."""
        here, validation = self.measured, self._reference
        has_margins = validation and here.has_margins(self.score) and validation.has_margins(self.score)
        return here.well_below(validation, self.score if has_margins else "accuracy")

    @property
    def threshold_moved(self) -> bool:
        """Whether it misses the requested sensitivity, or does much worse than on source validation."""
        here = self.measured
        if self.sensitivity is None or here.too_few:
            return False
        if self.sensitivity and here.has("sensitivity"):
            short = (self._far_short and here.has_margins("sensitivity")) or self._clearly_short
            return short or here.well_below(self.validation, "specificity")
        return any(here.well_below(self.validation, score) for score in ("sensitivity", "specificity"))

    @property
    def needs_adapting(self) -> bool:
        """A threshold that catches no positive has no interval, and is still worth setting again."""
        short = self._far_short and not self.cannot_be_judged
        return self.new_site and (self.dropped or self.threshold_moved or self.at_chance or short)

    @property
    def _far_short(self) -> bool:
        found = self.measured.block.get("sensitivity")
        return found is not None and (self.sensitivity or 0) - found >= LARGE_DROP

    @property
    def _clearly_short(self) -> bool:
        interval = self.measured.interval("sensitivity")
        return bool(interval and self.sensitivity and interval[1] < self.sensitivity)

    def decision(self) -> str:
        """The main result, as counts. Blank unless a threshold decides."""
        here, block = self.measured, self.measured.block
        if not (self.decided and here.has("sensitivity") and here.has("specificity")):
            return ""
        if "labels" in block:
            rates = f"a sensitivity of {block['sensitivity']:.0%} and a specificity of {block['specificity']:.0%}"
            text = f"On {here.name} ({counted(block['n'], here.noun)}), the labels' decisions have on average {rates}."
        else:
            found, missed, wrongly, cleared = (block[name] for name in COUNTS)
            text = (
                f"On {here.name}, the model finds {found:,} of the {counted(found + missed, here.noun)} labelled "
                f"{' or '.join(self.positive) or 'positive'} ({block['sensitivity']:.0%}), and clears "
                f"{cleared:,} of the {wrongly + cleared:,} others ({block['specificity']:.0%})."
            )
        if unjudged := block.get("not_judged"):
            text += f" {unjudged:,} cannot be judged, and count as referred."
        return text

    def paragraph(self) -> str:
        return " ".join(each[0].upper() + each[1:] for each in (self._level(), *self._chance(), *self._threshold()))

    def _quoted(self, score: str, label: str = "") -> str:
        interval = self.measured.interval(score)
        bounds = f" ({label}{100 * interval[0]:z.1f} to {100 * interval[1]:z.1f})" if interval else ""
        return figure(score, self.measured.block[score]) + bounds

    def _level(self) -> str:
        here, score, validation = self.measured, self.score, self._reference
        size, mean = counted(here.block["n"], here.noun), "the labels' mean " * ("labels" in here.block)
        if self.groups_are_exact and here.units < here.block["n"]:
            size += f" in {counted(here.units, 'group')}"
        level = f"On {here.name} ({size}), {mean}{SCORES[score]} is {self._quoted(score, '95% interval ')}."
        if validation is None:
            return level
        # From the rounded figures, so that a reader's subtraction agrees.
        drop = round(100 * validation.block[score], 1) - round(100 * self.value, 1)
        reference = f"source validation ({figure(score, validation.block[score])})"
        if not drop:
            return f"{level} That is the same as on {reference}."
        if here.too_few or validation.too_few:
            doubt = ", though so small a sample shows little"
        elif not (here.has_margins(score) and validation.has_margins(score)):
            doubt = ", though the margin of error is not known"
        else:
            doubt = "" if here.differs_from(validation, score) else ", which is within the margin of error"
        return f"{level} That is {abs(drop):.1f} points {'below' if drop > 0 else 'above'} {reference}{doubt}."

    def _chance(self) -> Iterator[str]:
        here, verdicts = self.measured, self.verdicts
        if here.one_class and here.block["n"] > 1:
            yield "All these images are of one class, so they cannot show whether the model beats chance."
        elif self.cannot_be_judged:
            few = "groups" if here.units < here.block["n"] else f"{here.noun}s"
            few += "" if here.too_few else " of the rarer class"
            if "accuracy" in verdicts and here.block["accuracy"] <= here.chance("accuracy"):
                yield self._against_chance("accuracy", 0) + "."
            yield f"There are too few {few} to show whether the model beats chance."
        elif verdicts:
            # If accuracy beats the baseline, the other scores are mentioned only where they disagree.
            plain = verdicts.get("accuracy") == 1
            told = {score: each for score, each in verdicts.items() if not plain or each < 1 or score == "accuracy"}
            text = "; ".join(self._against_chance(*each) for each in told.items())
            # A model that attends to rare classes may have skill and a low accuracy, so that alone is no verdict.
            if self.at_chance and set(verdicts) != {"accuracy"}:
                worse = -1 in (verdicts.get("auc"), verdicts.get("kappa"))
                verdict = "worse than chance" if worse else "at chance, as far as these images show"
                text = f"the model is {verdict}: {text}"
            yield f"{text}."

    def _against_chance(self, score: str, verdict: int) -> str:
        value, chance = self.measured.block[score], self.measured.chance(score)
        subject = SCORES[score].removeprefix("quadratic ")
        subject = f"its {subject}" + ("" if score == self.score else f" of {figure(score, value)}")
        if score == "accuracy":
            verb = "beats" if verdict == 1 else "does not clearly beat" if value > chance else "does not beat"
            return f"{subject} {verb} {BASELINE} ({figure(score, chance)})"
        verb = {1: "is above", 0: "cannot be distinguished from", -1: "is below"}[verdict]
        return f"{subject} {verb} chance ({100 * chance:.0f})"

    def _threshold(self) -> Iterator[str]:
        here, validation, asked = self.measured, self.validation, self.sensitivity
        scores = [score for score in ("sensitivity", "specificity") if here.has(score)]
        if asked is None or not scores:
            return
        subject = f"The threshold for {' or '.join(self.positive)}" if self.positive else "The threshold"
        if asked:
            subject += f", set for {100 * asked:g}% sensitivity,"
        text = f"{subject} gives " + " and ".join(f"{score} {self._quoted(score)}" for score in scores)
        if validation and all(map(validation.has, scores)):
            before = " and ".join(figure(score, validation.block[score]) for score in scores)
            text += f", against {before} on source validation"
        yield f"{text}."
        if here.has("sensitivity") and round(here.block["sensitivity"], 3) < round(asked, 3):
            if self._clearly_short:
                yield "So it misses the requested sensitivity there."
            elif here.interval("sensitivity"):
                yield f"That sensitivity is within the margin of error of the requested {100 * asked:g}%."
            else:
                yield "That sensitivity falls short."


def paragraphs(findings: Sequence[Finding]) -> list[str]:
    """One for each target or, of many, one for them all and one for the worst."""
    if len(findings) <= MOST_DESCRIBED:
        return [each.paragraph() for each in findings]
    metric = findings[0].leading
    ranked = sorted((each for each in findings if each.score == metric), key=lambda each: each.value)
    sentences = [f"There are {len(findings):,} targets."]
    if len(ranked) > 1:
        lowest, highest = (f"{figure(metric, each.value)} on {each.name}" for each in (ranked[0], ranked[-1]))
        sentences.append(f"Their {SCORES[metric]} ranges from {lowest} to {highest}.")
    kinds = {
        "Well below source validation": lambda each: each.dropped,
        "At chance, as far as the images show": lambda each: each.at_chance and each.measured.has("auc"),
        f"Not shown to beat {BASELINE}": lambda one: one.verdicts.get("accuracy", 1) < 1 and not one.cannot_be_judged,
        f"Better than {BASELINE}": lambda each: each.verdicts.get("accuracy") == 1,
        "The threshold does not transfer": lambda each: each.threshold_moved,
        "Too small to judge, or of one class": lambda each: each.cannot_be_judged,
    }
    for title, holds in kinds.items():
        if names := [each.name for each in findings if holds(each)]:
            sentences.append(f"{title}: {'all of them' if len(names) == len(findings) else in_words(names)}.")
    # A target of three images may score lowest by luck.
    worst = [each for each in ranked if not each.measured.too_few] or ranked or findings
    return [" ".join(sentences), worst[0].paragraph()]
