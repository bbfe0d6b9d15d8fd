"""The models of a cross-validation's folds, as one finished run. Its validation is their predictions out of fold."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from msgspec.structs import replace

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.splits import FOLD_MARK, Split, Use, joined
from pdg_jax.errors import require
from pdg_jax.inference.assessment import predictions_on
from pdg_jax.inference.predictor import join_members
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.table import PredictionTable, group_numbers
from pdg_jax.store import run_folder
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.records import ProgressRecord, RunRecord
from pdg_jax.store.run import Run
from pdg_jax.training.calibrating import unfitted, with_decision
from pdg_jax.training.debiasing import with_stored_offsets
from pdg_jax.training.finish import conclude

OUT_OF_FOLD = (
    "Source validation is out of fold: each image's prediction is from the one of {} models that was not trained, "
    "selected or calibrated on it. The targets' predictions are the ensemble's."
)


class Fold(NamedTuple):
    run: Run
    dataset: Dataset
    # As `ReportedRun.scored` gives it: the held-out fold, and the targets.
    scored: PredictionTable


def out_of_fold(folds: Sequence[Fold]) -> PredictionTable:
    """Each row has its `fold`, and the threshold of that fold's model."""
    fitted = [each.scored.calibration.threshold for each in folds]
    known = [each for each in fitted if each is not None]
    tables = []
    for index, ((_, _, scored), threshold) in enumerate(zip(folds, fitted, strict=True)):
        held = scored.take(scored.rows["domain"].str.endswith(FOLD_MARK).to_numpy())
        rows = held.rows.assign(domain=held.rows["domain"].str.removesuffix(FOLD_MARK), fold=index)
        # A fold whose validation had one class has no threshold of its own.
        own = np.full(held.positive_probability.shape, np.mean(known or 0) if threshold is None else threshold)
        tables.append(dataclasses.replace(held, rows=rows, thresholds=own if known else None))
    table = PredictionTable.concatenate(tables)
    table = table.take(table.rows.sort_values(["domain", "row"]).index.to_numpy())
    return dataclasses.replace(table, groups=group_numbers(table.rows))


def write_ensemble(folder: Path, folds: Sequence[Fold]) -> Run:
    """No model is run: the folds have already scored every image."""
    validation, trained = out_of_fold(folds), _joined_model([each.run for each in folds])
    dataset = _joined_dataset(folds, validation)
    shutil.rmtree(folder / run_folder.CHECKPOINTS, ignore_errors=True)
    run = Run.begin(folder, _record(folds[0].run.record, trained, dataset, len(folds)))
    with Checkpoints(folder, writing=True) as checkpoints:
        checkpoints.save(trained.step, {}, ProgressRecord(trained.step, finished=True), selected=trained.params)
    plain = dataclasses.replace(validation, calibration=unfitted(trained, dataset, run.record), thresholds=None)
    calibration = with_decision(plain, run.record, _weights(folds, validation))
    # The folds vote, since the labels out of fold must not choose the rule that they are scored by.
    by_grade = np.mean([each.scored.calibration.by_expected_grade for each in folds]) > 0.5
    trained = dataclasses.replace(
        trained, calibration=dataclasses.replace(calibration, by_expected_grade=bool(by_grade))
    )
    rows = joined(dataset.parts.targets)
    logits = np.mean([each.scored.logits[_positions(each.scored, rows)] for each in folds], axis=0)
    targets = predictions_on(trained, dataset, dataset.parts.targets, {"logits": logits})
    seen = [each.run.seen() for each in folds] if run.record.earlier_model else []
    conclude(run, trained, dataset, dataclasses.replace(validation, calibration=trained.calibration), targets, seen)
    return run


def _positions(table: PredictionTable, rows: np.ndarray) -> np.ndarray:
    order = np.argsort(own := table.rows["row"].to_numpy())
    return order[np.searchsorted(own[order], rows)]


def _joined_model(runs: Sequence[Run]) -> TrainedModel:
    """Each fold's temperature goes into its head. Heads on one frozen backbone become their mean."""
    members, shapes = [], set()
    for run in runs:
        model = TrainedModel.open(run, runs[0].runtime)
        heads = {name: model.params[name] / model.calibration.temperature for name in ("head.kernel", "head.bias")}
        members.append(model.params | {name: each.astype(np.float32) for name, each in heads.items()})
        shapes.add(
            dataclasses.replace(model.predictor, domains=model.predictor.domains if model.predictor.method else ())
        )
    require(
        len(shapes) == 1,
        "The folds' models differ in their domains, since a fold holds all of one. Use erm, or fewer folds.",
    )
    shared = {name: each for name, each in members[0].items() if name not in heads}
    if all(np.array_equal(each[name], value) for each in members[1:] for name, value in shared.items()):
        return dataclasses.replace(
            model, params=shared | {name: np.mean([each[name] for each in members], 0) for name in heads}
        )
    predictor = dataclasses.replace(model.predictor, members=len(members))
    return dataclasses.replace(model, predictor=predictor, params=jax.device_get(join_members(members)))


def _joined_dataset(folds: Sequence[Fold], validation: PredictionTable) -> Dataset:
    """It trains on whatever any fold learnt from, and has the targets that every fold scored."""
    first = folds[0].dataset
    uses, scored = np.zeros(len(first.labels), np.uint8), np.zeros(len(first.labels), int)
    for _, dataset, _ in folds:
        uses[[*dataset.train_rows, *dataset.validation_rows]] = Use.TRAIN
        scored[np.setdiff1d(joined(dataset.parts.targets), joined(dataset.parts.fold))] += 1
    uses[validation.rows["row"]] |= Use.VALIDATION.value
    uses[scored == len(folds)] = Use.TARGET
    removed = max(first.parts.leaks_removed, int(((scored > 0) & (scored < len(folds))).sum()))
    counts = {"leaks_removed": removed, "leaks_kept": max(each.dataset.parts.leaks_kept for each in folds)}
    return first.with_split(Split.of(first.manifest, uses, first.order, drawn_fraction=0.0, **counts))


def _record(first: RunRecord, trained: TrainedModel, dataset: Dataset, folds: int) -> RunRecord:
    return replace(
        first,
        predictor=trained.predictor.record(),
        training_images={name: len(rows) for name, rows in dataset.parts.train.items()},
        split=dataset.parts.to_json(dataset.order),
        notes=(*first.notes, OUT_OF_FOLD.format(folds)),
        folds=folds,
        machines=(),
    )


def _weights(folds: Sequence[Fold], table: PredictionTable) -> np.ndarray | None:
    """Under which the threshold rewards no shortcut. A fold's images have theirs from the next fold's offsets."""
    weights, rows = np.ones(table.labels.shape), table.rows["row"].to_numpy()
    for index, (run, dataset, _) in enumerate([*folds[1:], folds[0]]):
        stored, own = with_stored_offsets(dataset, run), (table.rows["fold"] == index).to_numpy()
        require(stored, f"{run.folder / run_folder.OFFSETS} is missing or damaged. {run_folder.FINISH_AGAIN}")
        if stored and stored.offsets:
            weights[own] = stored.offsets.weights_of(rows[own], table.labels[own])
    return weights
