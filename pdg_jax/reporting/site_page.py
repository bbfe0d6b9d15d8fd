"""The page that `adapt` writes, below its opening sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from PIL import Image
from sklearn.metrics import roc_curve

from pdg_jax.adaptation.fitting import Fitted
from pdg_jax.adaptation.site import Site, read_again
from pdg_jax.errors import listing
from pdg_jax.inference.heat_maps import MAPS, choose_map, heat_maps
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.reporting.drawing import chart, legend
from pdg_jax.reporting.mistakes import worst_first
from pdg_jax.reporting.overlays import overlay
from pdg_jax.reporting.page import THUMBNAIL, Gallery, Item, Section
from pdg_jax.reporting.runs import below_shared_folder
from pdg_jax.reporting.site_summary import STEPS, Account, assumptions, precisely
from pdg_jax.scoring.score_tables import SCORES, UNDEFINED, Table, percent

SHOWN_IMAGES, LISTED_FILES = 12, 50


def site_sections(account: Account, site: Site, trained: TrainedModel, fitted: Fitted | None) -> list[Section]:
    """`trained` is the model as it came."""
    sections = []
    if fitted:
        scores, sets = site_tables(account)
        sections += [
            Section("Scores", [scores, *_roc(fitted), *_mistakes(site, fitted)]),
            Section("Refit", [_steps(account)]),
            Section("Prediction sets", [sets]),
        ]
    sections.append(Section("How the site differs", [*_shift(account), *_least_familiar(site, trained)]))
    return [*sections, Section("Notes", [*assumptions(account), *account["notes"], *_left_out(account)])]


def site_tables(account: Account) -> list[Table]:
    """Those that the model card has too."""
    return [_scores(account), _sets(account)] if account["refit"] else []


def _scores(account: Account) -> Table:
    source = account["source"]
    titles = {"before": "as it came", "after": "adapted"}
    sets = {title: (account[which], account[f"{which}_intervals"]) for which, title in titles.items()}
    if source.get("validation"):
        sets["source validation"] = (source["validation"], {})
    rows = [["n", *(f"{block['n']:,}" for block, _ in sets.values())]]
    rows += [
        [title, *(percent(block.get(name), intervals.get(name)) for block, intervals in sets.values())]
        for name, title in SCORES.items()
        if any(account[which].get(name) is not None for which in ("before", "after"))
    ]
    caption = (
        "Scores here in percent, with 95% intervals that resample whole groups. The adapted model's are out of fold, "
        "but these labels chose its refit and set its threshold."
    )
    return Table("scores", caption, ["score", *sets], rows)


def _sets(account: Account) -> Table:
    sets = account["prediction_sets"]
    rows = [
        [name, f"{each['groups']:,}", "always", "100"]
        if each["threshold"] is None
        else [name, f"{each['groups']:,}", precisely(each["threshold"]), percent(each["expected"], each["interval"])]
        for name, each in zip(account["classes"], sets["classes"], strict=True)
    ]
    caption = (
        f"Prediction sets for a coverage of {100 * sets['coverage']:g}%. A class is in the set if its probability "
        f"reaches its threshold. A set has {sets['mean_size']:.2f} classes on average, and "
        f"{sets['empty']:.0%} are empty."
    )
    return Table("sets", caption, ["class", "labelled groups", "threshold", "expected coverage, %"], rows)


def _steps(account: Account) -> Table:
    refit, metric = account["refit"], SCORES[account["metric"]]
    rows = [
        [
            STEPS[each["step"]] + (" (kept)" if each["step"] == refit["kept"] else "") + _loses(account, each),
            percent(each["score"]),
            f"{each['brier']:.3f}",
            "{:z.3f} ± {:.3f}".format(*each["brier_fall"]) if each["compared_with"] else UNDEFINED,
        ]
        for each in refit["steps"]
    ]
    caption = (
        f"Each refit, out of {refit['folds']} folds of whole groups. To earn its place, it must lower the "
        f"Brier score of the last one that did by more than the standard error, "
        f"and neither lower the {metric} nor lose a class."
    )
    return Table("refits", caption, ["refit", f"{metric}, %", "Brier score", "its fall"], rows)


def _loses(account: Account, step: dict[str, Any]) -> str:
    lost = [account["classes"][each] for each in step["lost_classes"]]
    return f" (loses {listing(lost)})" if lost else ""


def _roc(fitted: Fitted) -> Iterator[Item]:
    decision = fitted.after.decision
    if decision is None or len(set(is_positive := np.isin(fitted.after.labels, decision.positive))) < 2:
        return

    def draw(axes: Axes, _panel: None) -> None:
        for which, title, scores in (("before", "as it came", fitted.before), ("after", "adapted", fitted.after)):
            assert scores.decision
            (line,) = axes.plot(*roc_curve(is_positive, scores.decision.probability)[:2], label=title)
            if (block := fitted.account[which]).get("sensitivity") is not None:
                axes.plot(1 - block["specificity"], block["sensitivity"], "o", color=line.get_color(), clip_on=False)
        axes.plot([0, 1], [0, 1], ":", color="grey", label="chance")
        axes.set(xlabel="1 - specificity", ylabel="sensitivity", aspect=1)
        legend(axes)

    yield chart(
        "roc", "ROC curves on the labelled images. Each dot is that model's threshold.", [None], draw, (3.9, 3.9)
    )


def _mistakes(site: Site, fitted: Fitted) -> Iterator[Item]:
    model, scores = fitted.model, fitted.after
    graded = len(model.classes) > 2 and model.predictor.ordered
    wrong = worst_first(scores, graded)
    if not len(wrong):
        return
    first_of_group = np.sort(np.unique(site.groups[site.labelled[wrong]], return_index=True)[1])
    worst, kind, images = wrong[first_of_group[:SHOWN_IMAGES]], choose_map(model), []
    pixels = read_again(model, site, site.labelled[worst])
    names = below_shared_folder(site.rows["path"].iloc[site.labelled[worst]])
    maps = heat_maps(model, pixels, scores.predictions[worst], kind)
    for at, picture, name, heat in zip(worst, map(_thumbnail, pixels), names, maps, strict=True):
        true, called = model.classes[scores.labels[at]], scores.predictions[at]
        words = f"{true}, called {model.classes[called]} ({scores.probabilities[at, called]:.0%})\n{name}"
        images.append(([picture, overlay(picture, heat)], words))
    order = "those furthest from the true grade" if graded else "the most confident"
    yield Gallery(
        f"The adapted model's mistakes out of fold, {order} first and one of each group: {len(images)} of "
        f"{len(wrong):,}. Check their labels too. The bright parts of each heat map, by {MAPS[kind]}, speak for "
        "the wrong answer.",
        images,
    )


def _shift(account: Account) -> Iterator[Item]:
    shift, rows = account["shift"], []
    if unfamiliar := shift["unfamiliar"]:
        rows.append(["unfamiliar images", percent(unfamiliar["site"]), percent(unfamiliar["source"])])
    if told := shift["separability"]:
        rows.append(["ROC-AUC of telling it from the source", percent(told["site"]), percent(told["source_halves"])])
        rows.append(["the same for each source domain, against the rest", UNDEFINED, percent(told["source_domains"])])
    here, there = shift["predicted_shares"]["site"], shift["predicted_shares"]["source"]
    for index, name in enumerate(account["classes"]):
        rows.append([f"images called {name}", percent(here[index]), percent(there[index] if there else None)])
    caption = "The model as it came, on all the site's images, in percent. For the ROC-AUC, the source is cut in two."
    yield Table("shift", caption, ["measure", "this site", "source validation"], rows)


def _least_familiar(site: Site, trained: TrainedModel) -> Iterator[Item]:
    if site.distances is None:
        return
    rows = np.argsort(-site.distances, kind="stable")[:SHOWN_IMAGES]
    if len(rows := rows[site.distances[rows] > trained.calibration.farthest]):
        names = below_shared_folder(site.rows["path"].iloc[rows])
        images = list(zip(map(_thumbnail, read_again(trained, site, rows)), names, strict=True))
        yield Gallery("The images that are least like the training data. Are they of the right kind?", images)


def _thumbnail(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels).resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR)


def _left_out(account: Account) -> Iterator[Item]:
    left_out = account["left_out"]
    if left_out:
        more = f" These are the first {LISTED_FILES}; site.json has all." if len(left_out) > LISTED_FILES else ""
        rows = [[each["path"], each["reason"]] for each in left_out[:LISTED_FILES]]
        yield Table("left-out", f"Images that are left out.{more}", ["path", "reason"], rows)
