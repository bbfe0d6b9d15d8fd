"""The page that `adapt` writes, below its opening sentences."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from PIL import Image
from sklearn.metrics import roc_curve

from pdg_jax.adaptation.adapting import Adapted
from pdg_jax.adaptation.fitting import Fitted
from pdg_jax.adaptation.site import Site, read_again
from pdg_jax.errors import listing
from pdg_jax.inference.heat_maps import MAPS, choose_map, heat_maps
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.reporting.drawing import chart
from pdg_jax.reporting.findings import counted
from pdg_jax.reporting.mistakes import order_of_mistakes, worst_mistakes
from pdg_jax.reporting.overlays import overlay
from pdg_jax.reporting.page import ENLARGED, Gallery, Item, Section
from pdg_jax.reporting.runs import below_shared_folder
from pdg_jax.reporting.site_summary import STEPS, SiteReport, assumptions, format_threshold
from pdg_jax.scoring.score_tables import SCORES, UNDEFINED, Table, label_table, percent, scores_table

SHOWN_IMAGES, LISTED_FILES = 12, 50
MODELS = {"before": "original", "after": "adapted"}


def site_sections(adapted: Adapted) -> list[Section]:
    report, site, fitted, sections = adapted.report, adapted.site, adapted.fitted, []
    if fitted:
        scores, *sets = site_tables(report)
        sections.append(Section("Scores", [scores, *_roc(fitted), *_mistakes(site, fitted)]))
        if sets:
            sections += [Section("Refit", [_steps(report)]), Section("Prediction sets", [*sets])]
        else:
            sections.append(
                Section("Each label", [label_table("this site", report["after"], report["after_intervals"])])
            )
    sections.append(Section("How the site differs", [*_shift(report), *_least_familiar(site, adapted.model)]))
    return [*sections, Section("Notes", [*assumptions(report), *report["notes"], *_left_out(report)])]


def site_tables(report: SiteReport) -> list[Table]:
    """The tables that the model card also shows."""
    return [_scores(report), *([_sets(report)] if report["prediction_sets"] else [])] if report["refit"] else []


def _scores(report: SiteReport) -> Table:
    source = report["source"]
    sets = {title: (report[which], report[f"{which}_intervals"]) for which, title in MODELS.items()}
    if report["after_by_group"]:
        sets = {f"{title}, by group": (report[f"{which}_by_group"], {}) for which, title in MODELS.items()} | sets
    if source.get("validation"):
        sets["source validation"] = (source["validation"], {})
    names = [name for name in SCORES if any(report[which].get(name) is not None for which in MODELS)]
    caption = (
        "Scores at this site in percent, with 95% intervals that resample whole groups. The adapted model's are out "
        "of fold, but these labels set its threshold."
    )
    return scores_table(caption, sets, names)


def _sets(report: SiteReport) -> Table:
    sets, rows = report["prediction_sets"], []
    for name, each in zip(report["classes"], sets["classes"], strict=True):
        if each["threshold"] is None:
            rows.append([name, f"{each['groups']:,}", format_threshold(each["in_use"]), "no guarantee"])
        else:
            coverage = percent(each["expected"], each["interval"])
            rows.append([name, f"{each['groups']:,}", format_threshold(each["threshold"]), coverage])
    caption = (
        f"Prediction sets for a coverage of {100 * sets['coverage']:g}%. A class is in the set if its probability "
        f"reaches its threshold. A set has {sets['mean_size']:.2f} classes on average, and "
        f"{sets['empty']:.0%} are empty."
    )
    return Table("sets", caption, ["class", "labelled groups", "threshold", "expected coverage, %"], rows)


def _steps(report: SiteReport) -> Table:
    refit, metric = report["refit"], SCORES[report["metric"]]
    rows = []
    for each in refit["steps"]:
        name = STEPS[each["step"]]
        if each["lost_classes"]:
            name += f" (halves the recall of {listing(report['classes'][at] for at in each['lost_classes'])})"
        rows.append([name, percent(each["score"]), f"{each['brier']:.3f}", f"{100 * each['weight']:.0f}"])
    caption = (
        f"Each refit, by {refit['folds']}-fold cross-validation over whole groups. The model is their mean, with more "
        "weight for a lower Brier score, and none for halving a class's recall. A prompt or a tuned backbone replaces "
        "that mean if it is clearly better."
    )
    return Table("refits", caption, ["refit", f"{metric}, %", "Brier score", "weight, %"], rows)


def _roc(fitted: Fitted) -> Iterator[Item]:
    is_positive = fitted.after.is_positive
    if fitted.after.space.multilabel or len(set(is_positive)) < 2:
        return

    def draw(axes: Axes, _panel: None) -> None:
        for (which, title), table in zip(MODELS.items(), (fitted.before, fitted.after), strict=True):
            (line,) = axes.plot(*roc_curve(is_positive, table.positive_probability)[:2], label=title)
            if (block := fitted.report[which]).get("sensitivity") is not None:
                axes.plot(1 - block["specificity"], block["sensitivity"], "o", color=line.get_color(), clip_on=False)
        axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
        axes.set(xlabel="1 - specificity", ylabel="sensitivity", aspect=1)

    caption = "ROC curves on the labelled images. Each dot is that model's threshold."
    yield chart("roc", caption, [None], draw, (3.9, 3.9))


def _mistakes(site: Site, fitted: Fitted) -> Iterator[Item]:
    model, (wrong, explained, captions) = fitted.model, worst_mistakes(fitted.after)
    if not len(wrong):
        return
    first_of_group = np.sort(np.unique(site.groups[site.labelled[wrong]], return_index=True)[1])
    chosen, kind = first_of_group[:SHOWN_IMAGES], choose_map(model)
    pixels = read_again(model, site, site.labelled[wrong[chosen]])
    names = below_shared_folder(site.rows["path"].iloc[site.labelled[wrong[chosen]]])
    maps = heat_maps(model, pixels, explained[chosen], kind)
    images = [
        ([picture, overlay(picture, heat)], f"{captions(at)}\n{name}")
        for at, picture, name, heat in zip(chosen, map(_thumbnail, pixels), names, maps, strict=True)
    ]
    order = order_of_mistakes(fitted.after)
    shown = f" This shows {len(images)}, {order} first, with at most one from a group." if len(wrong) > 1 else ""
    yield Gallery(
        f"Out of fold, the adapted model makes {counted(len(wrong), 'mistake')}.{shown} Check the labels too. The "
        f"bright parts of each heat map, by {MAPS[kind]}, support the wrong prediction.",
        images,
    )


def _shift(report: SiteReport) -> Iterator[Item]:
    shift, rows = report["shift"], []
    if unfamiliar := shift["unfamiliar"]:
        rows.append(["unfamiliar images", percent(unfamiliar["site"]), percent(unfamiliar["source"])])
    if separability := shift["separability"]:
        site, halves, domains = (percent(separability[key]) for key in ("site", "source_halves", "source_domains"))
        rows.append(["ROC-AUC of separating it from the source", site, halves])
        rows.append(["the same for each source domain, against the rest", UNDEFINED, domains])
    here, there = shift["predicted_shares"]["site"], shift["predicted_shares"]["source"]
    for index, name in enumerate(report["classes"]):
        rows.append([f"images predicted as {name}", percent(here[index]), percent(there[index] if there else None)])
    caption = "The original model on all the site's images, in percent. The source's ROC-AUC compares two halves of it."
    yield Table("shift", caption, ["measure", "this site", "source validation"], rows)


def _least_familiar(site: Site, trained: TrainedModel) -> Iterator[Item]:
    distances, unfamiliar = site.images.distances, site.images.unfamiliar
    if distances is not None and unfamiliar is not None and unfamiliar.any():
        rows = np.argsort(-distances, kind="stable")[: min(SHOWN_IMAGES, unfamiliar.sum())]
        names = below_shared_folder(site.rows["path"].iloc[rows])
        images = list(zip(map(_thumbnail, read_again(trained, site, rows)), names, strict=True))
        yield Gallery("The images that are least like the training data. Are they of the right kind?", images)


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels).resize((ENLARGED, ENLARGED), Image.Resampling.BILINEAR)


def _left_out(report: SiteReport) -> Iterator[Item]:
    left_out = report["left_out"]
    if left_out:
        more = f" These are the first {LISTED_FILES}; site.json has all." if len(left_out) > LISTED_FILES else ""
        rows = [[each["path"], each["reason"]] for each in left_out[:LISTED_FILES]]
        yield Table("left-out", f"Images that are left out.{more}", ["path", "reason"], rows)
