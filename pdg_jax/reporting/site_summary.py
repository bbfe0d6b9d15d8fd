"""What `adapt` found and did, in plain sentences made from `site.json`. Only `next_steps` names a path."""

import collections
import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pdg_jax.adaptation.fitting import FEWEST_GROUPS
from pdg_jax.adaptation.rare_classes import FEWEST_OF_A_CLASS
from pdg_jax.reporting.findings import Finding, counted, figure, in_words, with_command
from pdg_jax.reporting.verdicts import Measured
from pdg_jax.scoring.score_tables import SCORES

TO_LABEL = "to_label.csv"
DO_NOT_USE = "Do not use this model here"
NO_POSITIVE = "No class was named as positive, so there is no threshold. For one, add --config.data.positive=CLASS."
STEPS = {
    "nothing": "no change",
    "bias": "a bias for each class",
    "temperature": "a bias and a temperature",
    "head": "a refitted head",
    "prompt": "a prompt for the site and a refitted head",
}

Account = dict[str, Any]


def site_verdict(account: Account, earlier: str | None) -> str | None:
    """The sentence that must come first, if the model is unfit. The `earlier` one stands until labels overturn it."""
    finding = _finding(account, "after") if account["refit"] else None
    if finding and finding.at_chance:
        return f"{DO_NOT_USE}: on the labels of the site that it was adapted to, it is no better than chance."
    if earlier and not (finding and finding.beats_chance):
        return f"{DO_NOT_USE}: it was no better than chance at an earlier site, and no labels show it to be better now."
    return None


def site_summary(account: Account) -> list[str]:
    """Paragraphs, the most important first. They follow the verdict, if there is one."""
    if account["refit"]:
        parts = [each(account) for each in (_scores, _refit, _held, _threshold, _test, _sets, _shift)]
    else:
        parts = [each(account) for each in (_without_labels, _test, _shift)]
    paragraphs = (" ".join(sentences) for sentences in (*parts, _left_out(account), account["caveats"]))
    return [paragraph for paragraph in paragraphs if paragraph]


def _finding(account: Account, which: str) -> Finding:
    source, units = account["source"], account["labelled_groups"]
    validation = Measured.validation_of(source) if source.get("validation") else None
    measured = Measured("this site's labels", account[which], account[f"{which}_intervals"], units)
    with_kappa = account["metric"] == "kappa" or bool(account["calibration"]["grade_rule"])
    sensitivity = (source.get("sensitivity") or 0.0) if account["before"].get("sensitivity") is not None else None
    return Finding(measured, validation, account["metric"], with_kappa, sensitivity, groups_are_exact=True)


def _scores(account: Account) -> Iterator[str]:
    paragraph = _finding(account, "before").paragraph()
    yield f"Before any fitting, {paragraph[0].lower()}{paragraph[1:]}"


def _refit(account: Account) -> Iterator[str]:
    refit, after = account["refit"], _finding(account, "after")
    size = _size(account["labelled_images"], account["labelled_groups"], "labelled image")
    if len(refit["steps"]) == 1:
        yield "Nothing was refitted, because the method's own `predict` does not take its answers from the head."
    elif refit["kept"] == "nothing":
        yield f"No refit did clearly better in cross-validation on the {size}, so the probabilities are unchanged."
    else:
        yield f"Cross-validation on the {size} chose {STEPS[refit['kept']]}."
        scores = [each for each in dict.fromkeys((after.score, "accuracy")) if after.measured.has(each)]
        changes = []
        for score in scores:
            old, new = (figure(score, account[which][score]) for which in ("before", "after"))
            changes.append(f"{SCORES[score]} " + (f"stays at {new}" if old == new else f"goes from {old} to {new}"))
        yield f"Out of fold, {in_words(changes)}; the same labels chose the refit, so that is a little optimistic."
        if after.at_chance:
            yield "Even so, the model is at chance here, as far as these images show."


def _held(account: Account) -> Iterator[str]:
    refit = account["refit"]
    if held := refit["held_classes"]:
        them = "it" if len(held) == 1 else "them"
        yield f"The labels have {in_words(held)} in fewer than {FEWEST_OF_A_CLASS} groups, so these scores say little"
        yield f"about {them}."
        if refit["kept"] != "nothing":
            yield f"The refit was held to go on finding {them} as the model did before."
        if refit["prompt_asked"]:
            yield f"No prompt for the site was tried, since it could lose {them} unnoticed."


def _threshold(account: Account) -> Iterator[str]:
    promise, positive = account["threshold"], " or ".join(account["calibration"]["positive_classes"])
    if not promise:
        yield NO_POSITIVE
        return
    asked, threshold = promise["sensitivity"], promise["threshold"]
    if threshold is None:
        if asked:
            yield f"There are too few positives for a threshold with {100 * asked:g}% sensitivity: it needs {positive}"
            yield f"in {counted(promise['needed'], 'group')}, and the labels have it in {promise['groups']}."
        else:
            yield f"A threshold needs labelled images both with and without {positive}."
        yield "So this model has no threshold."
        return
    yield f"The new threshold calls {positive} at a probability of {precisely(threshold)} or more."
    if asked:
        low, high = promise["interval"]
        yield f"Set for {100 * asked:g}% sensitivity on {counted(promise['groups'], 'positive')}, one of each group,"
        yield f"it can be expected to catch {promise['expected']:.1%} of later ones"
        yield f"(95% interval {100 * low:.1f} to {100 * high:.1f})."
    else:
        yield "It has the best sum of sensitivity and specificity on these labels, and no guarantee."
    if (specificity := account["after"].get("specificity")) is not None:
        yield f"Its specificity on the labelled images is {specificity:.1%}."


def _test(account: Account) -> Iterator[str]:
    if not (test := account["test"]):
        return
    before, after = test["before"], test["after"]
    names = dict.fromkeys((account["metric"], "accuracy", "sensitivity", "specificity"))
    scores = [
        f"{SCORES[name]} is {figure(name, after[name])}"
        + ("" if before.get(name) is None else f" ({figure(name, before[name])} before)")
        for name in names
        if after.get(name) is not None
    ]
    yield f"The data's {counted(after['n'], 'test image')} had no part in any of this. There, {in_words(scores)}."


def precisely(threshold: float) -> str:
    """With three digits of its distance from 0 or from 1."""
    if 0.5 < threshold < 1:
        return f"{threshold:.{2 - math.floor(math.log10(1 - threshold))}f}"
    return f"{threshold:.3g}"


def _sets(account: Account) -> Iterator[str]:
    sets, short = account["prediction_sets"], _classes_with_too_few(account)
    yield f"Prediction sets hold the true class for at least {100 * sets['coverage']:g}% of each class's images, on"
    yield f"average; {sets['single']:.0%} of the labelled images get a single class."
    if short:
        verb, needed = "is" if len(short) == 1 else "are", sets["classes"][0]["needed"]
        yield f"With fewer than {counted(needed, 'labelled group')}, {in_words(short)} {verb} in every set."


def _classes_with_too_few(account: Account) -> list[str]:
    promises = zip(account["classes"], account["prediction_sets"]["classes"], strict=True)
    return [name for name, promise in promises if promise["threshold"] is None]


def _without_labels(account: Account) -> Iterator[str]:
    yield f"None of the site's {_size(account['images'], account['groups'], 'image')} has a label, so nothing here"
    yield "says how well the model does."
    stated = account["prevalence"]
    if not stated:
        yield "Its probabilities are unchanged."
    else:
        shares = zip(account["classes"], stated["shares"] or [], strict=False)
        prevalence = in_words([f"{name} {100 * share:.3g}%" for name, share in shares]) or "that of source validation"
        changes = ["re-centred"] if stated["recentred"] else []
        changes += ["corrected"] if stated["shares"] else []
        yield f"Its answers are {in_words(changes)} for the stated prevalence: {prevalence}."
    if account["calibration"]["threshold"] is not None:
        yield "Its threshold was set on other data, and may miss many more positives here."
    else:
        yield "It has no threshold." if account["calibration"]["positive"] else NO_POSITIVE


def _shift(account: Account) -> Iterator[str]:
    shift = account["shift"]
    if unfamiliar := shift["unfamiliar"]:
        yield f"{unfamiliar['site']:.0%} of the site's images are unlike the training data,"
        yield f"against {unfamiliar['source']:.0%} of source validation."
    if (told := shift["separability"]) and told["site"] is not None:
        yield f"Its features can be told from the source's with a ROC-AUC of {100 * told['site']:.0f},"
        yield "where 50 is chance."
        if told["source_domains"] is not None:
            yield f"Between the source's own domains that is {100 * told['source_domains']:.0f}."
    here, there = shift["predicted_shares"]["site"], shift["predicted_shares"]["source"]
    if there:
        at = max(range(len(here)), key=lambda index: round(here[index] - there[index], 9))
        if round(100 * here[at]) > round(100 * there[at]):
            yield f"The answer that grew most is {account['classes'][at]}: {here[at]:.0%} of the site's images,"
            yield f"against {there[at]:.0%} of source validation."
    if not account["refit"]:
        yield "A model can fail at a site that looks the same, and hold at one that does not."


def _left_out(account: Account) -> Iterator[str]:
    counts = collections.Counter(each["kind"] for each in account["left_out"])
    if counts:
        parts = [f"{count:,} {kind}" for kind, count in sorted(counts.items())]
        yield f"Images that are left out: {'; '.join(parts)}. site.json names them."


def _size(images: int, groups: int, noun: str) -> str:
    return counted(images, noun) + (f" in {counted(groups, 'group')}" if groups < images else "")


def next_steps(account: Account, again: Sequence[str], out: Path) -> list[str]:
    """`again` are the flags that name the model as it came, and the keys that still apply."""
    model, table = shlex.quote(str(out)), shlex.quote(str(out / TO_LABEL))
    promise = account.get("threshold") or {}
    asked = f" --sensitivity {promise['sensitivity']:g}" if promise.get("sensitivity") else ""
    if account["refit"] and account["verdict"]:
        advice = "Next, add the site's labelled images to the training data, and continue training from this model"
        return [with_command(advice, f"--config custom --config.model.pretrained={model} ...")]
    if account["refit"] and not (asked and promise["threshold"] is None):
        command = f"predict --workdir {model} --data PATH --out answers.csv"
        return [with_command("Next, classify the site's images", command)]
    advice = f"Next, fill in the {counted(account['to_label'], 'blank label')} of {TO_LABEL}, a random sample"
    if not account["to_label"]:
        advice, table = "Next, label more of the site's images, drawn at random and in whole groups", "PATH"
    if not account["refit"] and account["groups"] < FEWEST_GROUPS:
        return [f"Fitting needs labels from at least {FEWEST_GROUPS} groups. Next, gather more images from this site."]
    if promise.get("groups"):
        total = math.ceil(account["labelled_images"] * promise["needed"] / promise["groups"])
        advice += f" (at this rate, the threshold needs about {total:,} labels in all)"
    return [with_command(f"{advice}, and adapt again", f"adapt {shlex.join(again)} --data {table} --out DIR{asked}")]


def assumptions(account: Account) -> list[str]:
    """For the model card."""
    if not account["refit"]:
        stated = ["The stated prevalence is right, and each class looks as it did in training."]
        return ["Nothing was checked against labels at this site.", *(stated if account["prevalence"] else [])]
    sentences = [
        "Later images come from this site, with the same devices and the same kind of patients as the labelled ones.",
        "The labelled images are a random sample of whole groups, and their labels are right. If some classes were "
        "sought out, the probabilities follow the sample's prevalence. The sets still hold, and so does a guarantee "
        "for a single positive class.",
        "A guarantee is a mean over samples of labels, for one image of a new group. It is not about any one patient, "
        "nor about the pooled answer of a group.",
    ]
    if account["calibration"]["distance_threshold"] is None:
        return [*sentences, "This model does not flag unfamiliar images."]
    return [
        *sentences,
        "An image is still called unfamiliar if it is unlike the training data, even if it is usual here.",
    ]
