"""What `adapt` found and did, in plain sentences made from `site.json`. Only `next_steps` names a path."""

import collections
import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.adaptation.fitting import FEWEST_GROUPS
from pdg_jax.adaptation.refits import FEWEST_OF_A_CLASS
from pdg_jax.reporting.findings import Finding, counted, figure, in_words, with_command
from pdg_jax.reporting.verdicts import Measured
from pdg_jax.scoring.score_tables import SCORES

TO_LABEL = "to_label.csv"
# A site that is told from the source with a higher ROC-AUC than this has a style of its own.
DISTINCT = 0.95
DO_NOT_USE = "Do not use this model here"
NO_POSITIVE = "No class was named as positive, so there is no threshold. For one, add --config.data.positive=CLASS."
STEPS = {
    "nothing": "no change",
    "bias": "a bias for each class",
    "temperature": "a bias and a temperature",
    "head": "a refitted head",
    "prompt": "a prompt for the site and a refitted head",
    "tuned": "a tuned backbone",
}

# The content of `site.json`.
SiteReport = dict[str, Any]


def site_verdict(report: SiteReport, earlier: str | None) -> str | None:
    """The warning that comes first if the model must not be used. An `earlier` one stays until labels refute it."""
    finding = _finding(report, "after") if report["refit"] else None
    if finding and finding.at_chance:
        return f"{DO_NOT_USE}: on the labels of the site that it was adapted to, it is no better than chance."
    if earlier and not (finding and finding.beats_chance):
        return f"{DO_NOT_USE}: it was no better than chance at an earlier site, and no labels show it to be better now."
    return None


def site_summary(report: SiteReport) -> list[str]:
    """Paragraphs, the most important first. They follow the verdict, if there is one."""
    if report["refit"]:
        own = (_rare_classes, _threshold, _test, _sets) if report["prediction_sets"] else (_each_label, _test)
        parts = [each(report) for each in (_decision, _refit, _scores, *own, _shift)]
    else:
        parts = [each(report) for each in (_without_labels, _test, _shift)]
    paragraphs = (" ".join(sentences) for sentences in (*parts, _left_out(report), report["caveats"]))
    return [paragraph for paragraph in paragraphs if paragraph]


def _finding(report: SiteReport, which: str) -> Finding:
    source, units = report["source"], report["labelled_groups"]
    validation = Measured.validation_of(source) if source.get("validation") else None
    measured = Measured("this site's labels", report[which], report[f"{which}_intervals"], units)
    with_kappa = report["metric"] == "kappa" or bool(report["calibration"]["grade_rule"])
    sensitivity = (source.get("sensitivity") or 0.0) if report["before"].get("sensitivity") is not None else None
    decided = report["calibration"]["decision"] is not None and measured.has("sensitivity")
    return Finding(
        measured, validation, report["metric"], with_kappa, sensitivity, groups_are_exact=True, decided=decided
    )


def _scores(report: SiteReport) -> Iterator[str]:
    paragraph = _finding(report, "before").paragraph()
    yield f"Before any fitting, {paragraph[0].lower()}{paragraph[1:]}"


def _decision(report: SiteReport) -> Iterator[str]:
    """The main result, where a threshold decides."""
    block, unit = report["after_by_group"] or report["after"], "group" if report["after_by_group"] else "image"
    if report["calibration"]["decision"] and None not in (block.get("sensitivity"), block.get("specificity")):
        yield f"On the site's {counted(block['n'], f'labelled {unit}')}, the adapted model's decision has a"
        yield f"{'mean ' * ('labels' in block)}sensitivity of {block['sensitivity']:.1%}"
        yield f"and specificity of {block['specificity']:.1%}."
        yield "These labels also set its threshold, so expect a little less."


def _refit(report: SiteReport) -> Iterator[str]:
    refit, after = report["refit"], _finding(report, "after")
    size = _size(report["labelled_images"], report["labelled_groups"], "labelled image")
    used = {each["step"]: each["weight"] for each in refit.get("steps", ()) if each["weight"]}
    if len(refit.get("steps", ())) == 1:
        yield "Nothing was refitted, because the method's own `predict` does not take its logits from the head."
        return
    if list(used or [refit["kept"]]) == ["nothing"]:
        yield f"No refit did better in cross-validation on the {size}, so the probabilities are unchanged."
    else:
        parts = [f"{STEPS[step]} ({weight:.0%})" for step, weight in used.items()]
        chosen = (
            f"the mean of {in_words(parts)}" if len(used) > 1 else STEPS.get(refit["kept"], "a refit for each label")
        )
        yield f"Cross-validation on the {size} chose {chosen}."
        changes = []
        for score in dict.fromkeys((after.score, "auc" if report["calibration"]["decision"] else "accuracy")):
            if None not in (report["before"][score], report["after"][score]):
                old, new = (figure(score, report[which][score]) for which in ("before", "after"))
                changes.append(f"{SCORES[score]} " + (f"stays at {new}" if old == new else f"goes from {old} to {new}"))
        if changes:
            yield f"On labels that were left out of both the fit and the choice, {in_words(changes)}."
        if after.at_chance:
            yield "Even so, the model is at chance here, as far as these images show."
    if refit["not_tuned"]:
        yield f"The backbone was not tuned: {refit['not_tuned']}."


def _each_label(report: SiteReport) -> Iterator[str]:
    refit = report["refit"]
    if refit["labels"]:
        asked = next(iter(refit["labels"].values()))["sensitivity"]
        aim = (
            f"an expected sensitivity of at least {100 * asked:g}%"
            if asked
            else "the best sum of sensitivity and specificity"
        )
        yield f"The thresholds of {in_words(list(refit['labels']))} are set here, for {aim}."
    if held := refit["held_classes"]:
        yield f"Too few groups have or lack {in_words(held)}, so for those the model and its thresholds are unchanged."


def _rare_classes(report: SiteReport) -> Iterator[str]:
    refit = report["refit"]
    if rare := refit["held_classes"]:
        them = "it" if len(rare) == 1 else "them"
        yield f"The labels have {in_words(rare)} in fewer than {FEWEST_OF_A_CLASS} groups, so these scores say little"
        yield f"about {them}."
        if refit["kept"] not in ("nothing", "tuned"):
            yield f"The refit was constrained to keep predicting {them} as the original model did."
        if refit["prompt_asked"]:
            yield f"No prompt for the site was tried, since it could stop predicting {them} unnoticed."


def _threshold(report: SiteReport) -> Iterator[str]:
    guarantee, positive = report["threshold"], " or ".join(report["calibration"]["positive_classes"])
    if not guarantee:
        yield NO_POSITIVE
        return
    asked, threshold = guarantee["sensitivity"], guarantee["threshold"]
    if threshold is None:
        if asked:
            yield f"There are too few positives for a threshold with {100 * asked:g}% sensitivity: it needs {positive}"
            yield f"in {counted(guarantee['needed'], 'group')}, and the labels have it in {guarantee['groups']}."
        else:
            yield f"A threshold needs labelled images both with and without {positive}."
        yield "So this model has no threshold."
        return
    yield f"The new threshold flags {positive} at a probability of {format_threshold(threshold)} or more."
    if asked:
        low, high = guarantee["interval"]
        sample = counted(guarantee["groups"], "positive image")
        if report["after_by_group"]:
            sample = counted(guarantee["groups"], "positive group")
        elif report["labelled_groups"] < report["labelled_images"] and guarantee["groups"] > 1:
            sample = f"one positive image from each of {guarantee['groups']:,} groups"
        yield f"Set for {100 * asked:g}% sensitivity on {sample},"
        yield f"it can be expected to detect {guarantee['expected']:.1%} of later positives"
        yield f"(95% interval {100 * low:.1f} to {100 * high:.1f})."
    else:
        yield "It has the best sum of sensitivity and specificity on these labels, and no guarantee."


def _test(report: SiteReport) -> Iterator[str]:
    if not (test := report["test"]):
        return
    before, after = test["before"], test["after"]
    names = dict.fromkeys((report["metric"], "accuracy", "sensitivity", "specificity"))
    scores = [
        f"{SCORES[name]} is {figure(name, after[name])}"
        + ("" if before.get(name) is None else f" ({figure(name, before[name])} before)")
        for name in names
        if after.get(name) is not None
    ]
    yield f"On the data's {counted(after['n'], 'test image')}, which no fitting used, {in_words(scores)}."


def format_threshold(threshold: float) -> str:
    """With three digits of its distance from 0 or from 1."""
    if 0.5 < threshold < 1:
        return f"{threshold:.{2 - math.floor(math.log10(1 - threshold))}f}"
    return f"{threshold:.3g}"


def _sets(report: SiteReport) -> Iterator[str]:
    sets = report["prediction_sets"]
    short = [name for name, each in zip(report["classes"], sets["classes"], strict=True) if each["threshold"] is None]
    of = "the images" if short else "each class's images"
    yield f"Prediction sets contain the true class for about {100 * sets['coverage']:g}% of {of} or more, on"
    yield f"average; {sets['single']:.0%} of the labelled images get a single class."
    if short:
        needed = counted(sets["classes"][0]["needed"], "labelled group")
        yield f"That holds for each class too, but not for those with fewer than {needed}: {in_words(short)}."


def _without_labels(report: SiteReport) -> Iterator[str]:
    yield f"None of the site's {_size(report['images'], report['groups'], 'image')} has a label, so nothing here"
    yield "says how well the model does."
    stated = report["prevalence"]
    if not stated:
        yield "Its probabilities are unchanged."
    else:
        shares = zip(report["classes"], stated["shares"] or [], strict=False)
        prevalence = in_words([f"{name} {100 * share:.3g}%" for name, share in shares]) or "that of source validation"
        changes = ["re-centred"] if stated["recentred"] else []
        changes += ["corrected"] if stated["shares"] else []
        yield f"Its probabilities are {in_words(changes)} for the stated prevalence: {prevalence}."
    if report["calibration"]["threshold"] is not None:
        yield "Its threshold was set on other data, and may miss many more positives here."
    else:
        yield "It has no threshold." if report["calibration"]["positive"] else NO_POSITIVE


def _shift(report: SiteReport) -> Iterator[str]:
    shift = report["shift"]
    if count := shift["not_judged"]:
        yield f"{counted(count, 'image')} cannot be judged, being too dark, flat or blurred."
    if unfamiliar := shift["unfamiliar"]:
        yield f"{unfamiliar['site']:.0%} of the site's images are unlike the training data,"
        yield f"against {unfamiliar['source']:.0%} of source validation."
    if (separability := shift["separability"]) and separability["site"] is not None:
        yield "A classifier separates its features from the source's with a ROC-AUC of"
        yield f"{100 * separability['site']:.0f}, where 50 is chance."
        if unfamiliar and unfamiliar["site"] < 2 * unfamiliar["source"] and separability["site"] > DISTINCT:
            yield "So the site has a style of its own, although its single images lie within the sources' wide range."
        if separability["source_domains"] is not None:
            yield "For comparison, separating one source domain from the others gives"
            yield f"{100 * separability['source_domains']:.0f} on average."
    here, there = shift["predicted_shares"]["site"], shift["predicted_shares"]["source"]
    if there:
        at = max(range(len(here)), key=lambda index: round(here[index] - there[index], 9))
        if round(100 * here[at]) > round(100 * there[at]):
            yield f"The class whose share of predictions grew most is {report['classes'][at]}:"
            yield f"{here[at]:.0%} of the site's images, against {there[at]:.0%} of source validation."
    if not report["refit"]:
        yield "A model can fail at a site that looks the same, and work at one that does not."


def _left_out(report: SiteReport) -> Iterator[str]:
    counts = collections.Counter(each["kind"] for each in report["left_out"])
    if counts:
        parts = [f"{count:,} {kind}" for kind, count in sorted(counts.items())]
        yield f"Images that are left out: {'; '.join(parts)}. site.json names them."


def _size(images: int, groups: int, noun: str) -> str:
    return counted(images, noun) + (f" in {counted(groups, 'group')}" if groups < images else "")


def next_steps(report: SiteReport, again: Sequence[str], out: Path) -> list[str]:
    """`again` are the flags that name the original model, and the keys that still apply."""
    model, table = shlex.quote(str(out)), shlex.quote(str(out / TO_LABEL))
    guarantee = report.get("threshold") or {}
    asked = f" --sensitivity {guarantee['sensitivity']:g}" if guarantee.get("sensitivity") else ""
    if report["refit"] and report["verdict"]:
        advice = "Next, add the site's labelled images to the training data, and continue training from this model"
        return [with_command(advice, f"--config custom --config.model.pretrained={model} ...")]
    if report["refit"] and not (asked and guarantee["threshold"] is None):
        command = f"predict --workdir {model} --data PATH --out answers.csv"
        return [with_command("Next, classify the site's images", command)]
    advice = f"Next, fill in the {counted(report['to_label'], 'blank label')} of {TO_LABEL}, a random sample"
    if not report["to_label"]:
        advice, table = "Next, label more of the site's images, drawn at random and in whole groups", "PATH"
    if not report["refit"] and report["groups"] < FEWEST_GROUPS:
        return [f"Fitting needs labels from at least {FEWEST_GROUPS} groups. Next, gather more images from this site."]
    if guarantee.get("groups"):
        total = math.ceil(report["labelled_images"] * guarantee["needed"] / guarantee["groups"])
        advice += f" (at this rate, the threshold needs about {total:,} labels in all)"
    return [with_command(f"{advice}, and adapt again", f"adapt {shlex.join(again)} --data {table} --out DIR{asked}")]


def assumptions(report: SiteReport) -> list[str]:
    """For the model card."""
    if not report["refit"]:
        stated = ["The stated prevalence is right, and each class looks as it did in training."]
        return ["Nothing was checked against labels at this site.", *(stated if report["prevalence"] else [])]
    sentences = [
        "Later images come from this site, with the same devices and the same kind of patients as the labelled ones.",
        "The labelled images are a random sample of whole groups, and their labels are right. If some classes were "
        "oversampled, the probabilities follow the sample's prevalence. The sets still hold, and so does a guarantee "
        "for a single positive class.",
        "A guarantee is a mean over samples of labels, and is not about any one patient. A prediction set's is for one "
        f"image of a new group, and the threshold's for {'a new group' if report['after_by_group'] else 'the same'}.",
    ]
    if report["calibration"]["distance_threshold"] is None:
        return [*sentences, "This model does not flag unfamiliar images."]
    return [*sentences, "An image that is unlike the training data is flagged as unfamiliar, even if it is usual here."]
