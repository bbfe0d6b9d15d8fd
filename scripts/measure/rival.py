"""The tables that set pdg_jax beside fastai, on one split and in the same time."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from measure.runs import Row, timed, train
from pdg_jax.data.splits import joined
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.calibration import fit_threshold
from pdg_jax.scoring.columns import probability_columns
from pdg_jax.store.run import Run

RIVALS_BACKBONE = "timm/resnet18.a1_in1k"
# A fifth of the patients is held out, as the first of five folds.
ODIR = {"data.path_column": "filename", "data.label_column": "N,D,G,C,A,H,M,O", "data.multilabel": True}
ODIR |= {"data.group_column": "ID", "data.folds": 5, "train.metric": "auc"}


def rival(flags: argparse.Namespace) -> list[Row]:
    """Our default in the same time as fastai and in half of it, and our recipe on fastai's backbone."""
    keys = {"data.target": flags.targets[0]} if flags.targets else {}
    name = "-".join([flags.config, *keys.values()] if keys else [flags.config, "0"])
    sides = {"pdg_jax": train(flags, name, flags.config, keys)}
    theirs = _with_threshold(flags, flags.out / f"{name}-fastai", sides["pdg_jax"].run)
    sides["pdg_jax, half the time"] = train(
        flags, f"{name}-half", flags.config, keys | {"train.minutes": flags.minutes / 2}
    )
    if flags.same_backbone:
        same = {"model.pretrained": RIVALS_BACKBONE, "model.image_size": flags.rival_size}
        sides["pdg_jax, the same backbone"] = train(flags, f"{name}-same", flags.config, keys | same)
    ours = [{"": side, **each.scores(), "Minutes": each.minutes, "Model": each.model} for side, each in sides.items()]
    return [theirs, *ours]


def odir(flags: argparse.Namespace) -> list[Row]:
    """Eight labels, which belong to the patient. `--data` is `full_df.csv`."""
    ours = train(flags, "odir", "custom", ODIR)
    scored, chances, theirs = _fastai(flags, flags.out / "odir-fastai", ours.run)
    held_out = (scored["role"] == "target").to_numpy()
    space, rows = ours.run.predictor.space, scored[held_out]
    own = ours.predictions.set_index("path").loc[rows["path"], probability_columns(space)].to_numpy()
    truth, patients = pd.DataFrame(space.encode(rows["label"]).values), rows["group"].to_numpy()

    def aucs(found: np.ndarray) -> Row:
        by_patient = (each.groupby(patients).mean() for each in (truth, pd.DataFrame(found)))
        return {"By image": 100 * roc_auc_score(truth, found), "By patient": 100 * roc_auc_score(*by_patient)}

    return [
        {"": "fastai", **aucs(chances[held_out]), **theirs},
        {"": "pdg_jax", **aucs(own), "Minutes": ours.minutes, "Model": ours.model},
    ]


def _with_threshold(flags: argparse.Namespace, folder: Path, run: Run) -> Row:
    """fastai's scores, with a threshold that is set on validation by our rule."""
    scored, chances, described = _fastai(flags, folder, run)
    positive, row = str(run.results.calibration.positive), {}
    scored = scored.assign(truth=scored["label"] == positive, score=chances[:, run.predictor.classes.index(positive)])
    validation = scored[scored["role"] != "target"]
    threshold = fit_threshold(validation["score"].to_numpy(), validation["truth"].to_numpy(), 0)
    for name, own in scored[scored["role"] == "target"].groupby("domain"):
        row[f"{name}, balanced accuracy"] = 100 * balanced_accuracy_score(own["truth"], own["score"] >= threshold)
        row[f"{name}, ROC-AUC"] = 100 * roc_auc_score(own["truth"], own["score"])
    return {"": "fastai", **row, **described}


def _fastai(flags: argparse.Namespace, folder: Path, run: Run) -> tuple[pd.DataFrame, np.ndarray, Row]:
    """On the split of `run`: the validation and target rows, their probabilities, and the cells that describe it."""
    dataset, job = own_dataset(run), folder / "job.json"
    parts = {"train": dataset.parts.train, "validation": dataset.parts.validation, "target": dataset.parts.targets}
    images = pd.concat([dataset.manifest.rows.iloc[joined(rows)].assign(role=role) for role, rows in parts.items()])
    command, classes = [flags.rival_python, "-m", "measure.fastai_side"], list(run.predictor.classes)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    if not (job.exists() and "epochs" in json.loads(job.read_text())):
        folder.mkdir(parents=True, exist_ok=True)
        images.to_csv(folder / "images.csv", index=False)
        model = {"backbone": RIVALS_BACKBONE, "image_size": flags.rival_size, "preprocess": run.predictor.preprocess}
        model["multilabel"] = run.predictor.multilabel
        job.write_text(
            json.dumps(model | {"classes": classes, "minutes": flags.minutes, "seed": 0, "folder": str(folder)})
        )
        subprocess.run([*command, "plan", str(job)], stdout=sys.stderr, check=True)
    minutes, planned = timed([*command, "train", str(job)], folder, folder), json.loads(job.read_text())

    described = f"{RIVALS_BACKBONE}, {flags.rival_size} pixels, 1 + {planned['epochs']} epochs at {planned['rate']:.1g}"
    scored = images[images["role"] != "train"].reset_index()
    return scored, np.load(folder / "probabilities.npy"), {"Minutes": minutes, "Model": described}
