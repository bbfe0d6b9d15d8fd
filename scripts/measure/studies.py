"""The tables of a clinical study: what cross-validation gives, and which images are set aside."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter

import pdg_jax
from measure.runs import SMALL_RUN, Row, Trained, train
from measure.sides import show
from pdg_jax.data.splits import joined
from pdg_jax.reporting.folds import WRONG_LABELS
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.decision import NOT_JUDGED
from pdg_jax.store.crossval import CrossValidation
from pdg_jax.store.run import Run

SPOILT: dict[str, Callable[[Image.Image], Image.Image]] = {
    "as they are": lambda image: image,
    "black": lambda image: image.point(lambda value: 0),
    "a fifth as bright": lambda image: image.point(lambda value: value // 5),
    "blurred by 2% of the width": lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 50)),
    "blurred by 1% of the width": lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 100)),
}


def folds(flags: argparse.Namespace) -> list[Row]:
    """Five folds of the mitoses' source. `AMI-BR.csv` has three pathologists' votes."""
    keys = SMALL_RUN | {"model.image_size": 70, "train.batch_size": 24, "train.steps": flags.steps, "train.minutes": 0}
    ensemble, stored = train(flags, "folds", "mitoses", keys, "crossval"), CrossValidation(flags.out / "folds")
    single = pd.DataFrame([Trained(run, np.nan).scores() for run in stored.folds])[list(ensemble.scores())]
    show([{"": "One fold's model", **single.mean()}, {"": "The ensemble", **ensemble.scores()}])

    votes, rows = pd.read_csv(Path(flags.data, "AMI-BR.csv")), pd.read_csv(stored.folder / "predictions.csv")
    for_atypical = votes.filter(regex=r"expert\d_atypical").sum(axis=1)
    divided = dict(zip(votes["dataset"] + "_" + votes["uid"].astype(str), for_atypical.isin([1, 2]), strict=True))
    flagged = pd.read_csv(stored.folder / WRONG_LABELS)["path"]
    sets = {
        "Not flagged": rows["path"][~rows["path"].isin(flagged)],
        "Flagged": flagged,
        "The first 100": flagged[:100],
    }
    print(f"Slides in more than one fold: {(rows.groupby('group')['fold'].nunique() > 1).sum()}.")
    return [
        {
            "": name,
            "Images": len(paths),
            "Pathologists disagreed": 100 * np.mean([divided[Path(x).stem] for x in paths]),
        }
        for name, paths in sets.items()
    ]


def quality(flags: argparse.Namespace) -> list[Row]:
    """Spoilt copies of the held-out eyes with a disease, for the run of the table `odir`."""
    run = Run(flags.out / "odir")
    dataset, model, rows = own_dataset(run), pdg_jax.load_model(run.folder), []
    held_out = dataset.manifest.rows.iloc[joined(dataset.parts.targets)]
    files = held_out["file"][held_out["label"] != "N"][:300]
    for name, spoil in SPOILT.items():
        answers = model.decide(spoil(Image.open(file).convert("RGB")) for file in files)["prediction"]
        rows.append({"Copies": name, "Images": len(files), "Cannot be judged": 100 * np.mean(answers == NOT_JUDGED)})
    return rows
