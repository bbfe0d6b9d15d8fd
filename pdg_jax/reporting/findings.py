"""How a model does on one set of images, in plain sentences. A run's summary and a sweep's are made of these."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pdg_jax.errors import as_urls, listing
from pdg_jax.reporting.verdicts import LARGE_FALL, Measured
from pdg_jax.scoring.score_tables import SCORES
from pdg_jax.store.records import Results, RunRecord

# More targets than this are told together, and only the worst in full.
MOST_TOLD = 4
COMMONEST = "always giving the commonest answer"


def figure(score: str, value: float) -> str:
    """On the tables' scale of 100. AUC and kappa are not shares of the images, so they have no percent sign."""
    return f"{100 * value:z.1f}" + ("" if score in ("auc", "kappa") else "%")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def in_words(names: Sequence[str]) -> str:
    """`a, b and c`, or the first few and a count of the rest."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if 1 < len(names) <= 8 else listing(names)


def with_command(advice: str, command: str) -> str:
    """The command has an indented line of its own, which a page sets as code."""
    return f"{advice}:\n  pdg-jax {as_urls(command)}"


def validating_domains(record: RunRecord, results: Results) -> list[str]:
    """Those that validated a model without training it, as with `data.validation_domains`."""
    return [name for name in results.validation_domains if name not in record.training_images]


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

    @classmethod
    def of(cls, record: RunRecord, results: Results, target: str | None) -> "Finding":
        validation = Measured.validation_of(results.to_json())
        measured = validation if target is None else Measured.target_of(results, target)
        assert measured
        named = record.task.positive
        thresholded = named and results.calibration.threshold is not None
        known = [*(f"{name}:test" for name in record.training_images), *validating_domains(record, results)]
        return cls(
            measured,
            None if target is None else validation,
            results.metric,
            results.metric == "kappa" or bool(results.calibration.grade_rule),
            record.task.sensitivity if thresholded else None,
            results.group_rule is not None,
            results.calibration.positive_classes if thresholded else (),
            new_site=target is not None and target not in known,
        )

    @property
    def name(self) -> str:
        return self.measured.name

    @property
    def score(self) -> str:
        """The score to lead with. Among images of one class, only accuracy means what it says."""
        usable = self.measured.has(self.metric) and not self.measured.one_class
        return self.metric if usable or not self.measured.has("accuracy") else "accuracy"

    @property
    def value(self) -> float:
        return self.measured.block[self.score]

    @property
    def at_chance(self) -> bool:
        return self.measured.at_chance(self.with_kappa)

    @property
    def beats_chance(self) -> bool:
        return 1 in self.measured.verdicts(self.with_kappa).values()

    @property
    def cannot_be_judged(self) -> bool:
        here = self.measured
        return here.too_few or here.one_class or here.too_few_of_a_class(self.with_kappa)

    @property
    def misses_commonest(self) -> bool:
        """Whether accuracy could have been shown to beat the commonest answer's, and was not."""
        return not self.cannot_be_judged and self.measured.verdicts(False).get("accuracy", 1) < 1

    @property
    def _comparable(self) -> bool:
        validation = self.validation
        if validation is None or validation.one_class or self.measured.one_class:
            return False
        return validation.has(self.score)

    @property
    def fell(self) -> bool:
        """Accuracy decides where the leading score has no margin of error, as a perfect ROC-AUC has none."""
        here, validation = self.measured, self.validation
        if validation is None or not self._comparable:
            return False
        has_margins = here.has_margins(self.score) and validation.has_margins(self.score)
        return here.well_below(validation, self.score if has_margins else "accuracy")

    @property
    def threshold_moved(self) -> bool:
        """Whether it misses the sensitivity that was asked for, or does much worse than on source validation."""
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
        return self.new_site and (self.fell or self.threshold_moved or self.at_chance or short)

    @property
    def _far_short(self) -> bool:
        found = self.measured.block.get("sensitivity")
        return found is not None and (self.sensitivity or 0) - found >= LARGE_FALL

    @property
    def _clearly_short(self) -> bool:
        interval = self.measured.interval("sensitivity")
        return bool(interval and self.sensitivity and interval[1] < self.sensitivity)

    def paragraph(self) -> str:
        return " ".join([self._level(), *self._chance(), *self._threshold()])

    def _quoted(self, score: str, label: str = "") -> str:
        interval = self.measured.interval(score)
        bounds = f" ({label}{100 * interval[0]:z.1f} to {100 * interval[1]:z.1f})" if interval else ""
        return figure(score, self.measured.block[score]) + bounds

    def _level(self) -> str:
        here, score, validation = self.measured, self.score, self.validation
        size = counted(here.block["n"], "image")
        if self.groups_are_exact and here.units < here.block["n"]:
            size += f" in {counted(here.units, 'group')}"
        level = f"On {here.name} ({size}), {SCORES[score]} is {self._quoted(score, '95% interval ')}."
        if validation is None or not self._comparable:
            return level
        # Of the figures as they are printed, so that a reader's subtraction agrees.
        fall = round(100 * validation.block[score], 1) - round(100 * self.value, 1)
        reference = f"source validation ({figure(score, validation.block[score])})"
        if not fall:
            return f"{level} That is the same as on {reference}."
        if here.too_few or validation.too_few:
            doubt = ", though so small a sample shows little"
        elif not (here.has_margins(score) and validation.has_margins(score)):
            doubt = ", though the margin of error is not known"
        else:
            doubt = "" if here.differs_from(validation, score) else ", which is within the margin of error"
        return f"{level} That is {abs(fall):.1f} points {'below' if fall > 0 else 'above'} {reference}{doubt}."

    def _chance(self) -> Iterator[str]:
        here, verdicts = self.measured, self.measured.verdicts(self.with_kappa)
        if here.one_class and here.block["n"] > 1:
            yield "All these images are of one class, so they cannot show whether the model beats chance."
        elif here.too_few or here.too_few_of_a_class(self.with_kappa):
            few = "groups" if here.units < here.block["n"] else "images"
            if not here.too_few:
                few += " of the rarer class"
            if "accuracy" in verdicts and here.block["accuracy"] <= here.chance("accuracy"):
                clause = self._against_chance("accuracy", 0)
                yield f"{clause[0].upper()}{clause[1:]}."
            yield f"There are too few {few} to show whether the model beats chance."
        elif verdicts:
            # A model that beats the commonest answer needs no word on the other scores that agree.
            plain = verdicts.get("accuracy") == 1
            told = {score: each for score, each in verdicts.items() if not plain or each < 1 or score == "accuracy"}
            text = "; ".join(self._against_chance(*each) for each in told.items())
            # A model that attends to rare classes may have skill and a low accuracy, so that alone is no verdict.
            if self.at_chance and set(verdicts) != {"accuracy"}:
                worse = -1 in (verdicts.get("auc"), verdicts.get("kappa"))
                verdict = "worse than chance" if worse else "at chance, as far as these images show"
                text = f"the model is {verdict}: {text}"
            yield f"{text[0].upper()}{text[1:]}."

    def _against_chance(self, score: str, verdict: int) -> str:
        value, chance = self.measured.block[score], self.measured.chance(score)
        subject = SCORES[score].removeprefix("quadratic ")
        subject = f"its {subject}" + ("" if score == self.score else f" of {figure(score, value)}")
        if score == "accuracy":
            verb = "beats" if verdict == 1 else "does not clearly beat" if value > chance else "does not beat"
            return f"{subject} {verb} {COMMONEST} ({figure(score, chance)})"
        verb = {1: "is above", 0: "cannot be told from", -1: "is below"}[verdict]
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
                yield "So its sensitivity does not hold there."
            elif here.interval("sensitivity"):
                yield "That sensitivity falls short, though within the margin of error."
            else:
                yield "That sensitivity falls short."


def paragraphs(findings: Sequence[Finding]) -> list[str]:
    """One for each target or, of many, one for them all and one for the worst."""
    if len(findings) <= MOST_TOLD:
        return [each.paragraph() for each in findings]
    metric = findings[0].metric
    ranked = sorted((each for each in findings if each.score == metric), key=lambda each: each.value)
    sentences = [f"There are {len(findings):,} targets."]
    if len(ranked) > 1:
        lowest, highest = (f"{figure(metric, each.value)} on {each.name}" for each in (ranked[0], ranked[-1]))
        sentences.append(f"Their {SCORES[metric]} runs from {lowest} to {highest}.")
    kinds = {
        "Well below source validation": lambda each: each.fell,
        "At chance, as far as the images show": lambda each: each.at_chance and each.measured.has("auc"),
        f"Not shown to beat {COMMONEST}": lambda each: each.misses_commonest,
        f"Better than {COMMONEST}": lambda each: each.measured.verdicts(False).get("accuracy") == 1,
        "The threshold does not carry over": lambda each: each.threshold_moved,
        "Too small to judge, or of one class": lambda each: each.cannot_be_judged,
    }
    for title, holds in kinds.items():
        if names := [each.name for each in findings if holds(each)]:
            sentences.append(f"{title}: {'all of them' if len(names) == len(findings) else in_words(names)}.")
    # A target of three images may score lowest by luck.
    worst = [each for each in ranked if not each.measured.too_few] or ranked or findings
    return [" ".join(sentences), worst[0].paragraph()]


def adapting(findings: Sequence[Finding], run: Path) -> str | None:
    """The advice to fit the model to the new sites at which it falls short, if there are any."""
    needy = [each for each in findings if each.needs_adapting]
    if not needy:
        return None
    command, sites = f"adapt --workdir {shlex.quote(str(run))} --data PATH --out DIR", [each.name for each in needy]
    advice = f"Next, fit the model to {in_words(sites)}" + (", one at a time," if len(sites) > 1 else "")
    advice += " with some labelled images from there"
    if asked := needy[0].sensitivity:
        command += f" --sensitivity {asked:g}"
    elif any(each.threshold_moved for each in needy):
        advice += ", and set its threshold for the sensitivity S that you need"
        command += " --sensitivity S"
    return with_command(advice, command)
