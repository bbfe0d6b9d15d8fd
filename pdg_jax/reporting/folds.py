"""What only a cross-validation can show: its likely wrong labels, and the ensemble beside its folds."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.images.decoding import resize
from pdg_jax.data.splits import FOLD_MARK
from pdg_jax.files.spreadsheets import write_csv
from pdg_jax.reporting.findings import counted
from pdg_jax.reporting.page import ENLARGED, Gallery, Item, Section, write_page
from pdg_jax.reporting.runs import below_shared_folder
from pdg_jax.scoring.label_errors import likely_wrong_labels
from pdg_jax.scoring.score_tables import SCORES, Table, in_percent, percent
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.run import Run

WRONG_LABELS, WRONG_LABELS_PAGE = "wrong_labels.csv", "wrong_labels.html"
MOST_SHOWN, MOST_PAIRS = 24, 12


def write_wrong_labels(folder: Path, table: PredictionTable, dataset: Dataset) -> None:
    """`table` is out of fold, with each image's `row` in the data."""
    doubtful = likely_wrong_labels(table)
    rows = table.rows.assign(file=below_shared_folder(table.rows["path"])).iloc[doubtful.pop("position")]
    found = pd.concat([rows.reset_index(drop=True), doubtful], axis=1)
    write_csv(folder / WRONG_LABELS, found[["path", "domain", "group", *doubtful]])
    summary = [f"No label of the {counted(len(table), 'image')} looks wrong."]
    if len(found):
        summary = [
            f"Have these labels checked: {len(found):,} among {counted(len(table), 'image')} look wrong to "
            f"a model that never saw them. {WRONG_LABELS} lists them all, the most doubtful first.",
            "The model is often the one that is wrong, and a hard image is listed as readily as a mistaken label. "
            "Change a label only on an expert's word: to drop these unchecked would flatter the scores.",
        ]
    pairs = sorted(found.groupby(["given", "suggested"]), key=lambda each: -len(each[1]))
    galleries = [_gallery(dataset, each) for _, each in pairs[:MOST_PAIRS]]
    counts = [[str(given), str(suggested), f"{len(each):,}"] for (given, suggested), each in pairs]
    listed = Table("wrong_labels", "Doubtful labels.", ["labelled", "the model suggests", "images"], counts)
    sections = [Section("The most doubtful", [*galleries, listed])] if pairs else []
    write_page(folder / WRONG_LABELS_PAGE, "Likely wrong labels", sections, summary)


def _gallery(dataset: Dataset, found: pd.DataFrame) -> Gallery:
    shown, (given, suggested) = found[:MOST_SHOWN], found[["given", "suggested"]].iloc[0]
    images = [
        (
            Image.fromarray(resize(dataset.prepared.records.image(row), ENLARGED)),
            f"The model gives {suggested} a probability of {in_percent(chance)}.\n{file}",
        )
        for row, chance, file in zip(shown["row"], shown["p_suggested"], shown["file"], strict=True)
    ]
    caption = f"Labelled {given}, where the model suggests {suggested}: {len(shown)} of {len(found):,}."
    return Gallery(caption, images, shown["path"].tolist())


def fold_items(ensemble: Run, folds: Sequence[Run]) -> Iterator[Item]:
    results = ensemble.results
    decided = results.calibration.decision is not None
    scores = dict.fromkeys(["auc", "balanced_accuracy"] if decided else [results.metric, "auc"])
    rows = []
    for name in dict.fromkeys(name for fold in folds for name in fold.results.targets):
        for score in scores:
            each = [fold.results.targets.get(name, {}).get(score) for fold in folds]
            known = [value for value in each if value is not None]
            mean, together = float(np.mean(known)) if known else None, results.targets.get(name, {}).get(score)
            title = f"{name.removesuffix(FOLD_MARK)}, out of fold" if name.endswith(FOLD_MARK) else name
            rows.append([f"{title}: {SCORES[score]}", *map(percent, [*each, mean, together])])
    header = ["images and score", *(f"fold {at}" for at in range(len(folds))), "mean", "ensemble"]
    yield Table(
        "folds", "Each fold's model, by image and in percent. The ensemble is scored on the targets only.", header, rows
    )
    yield f"{WRONG_LABELS_PAGE}, in the cross-validation's folder, shows the labels that look wrong."
