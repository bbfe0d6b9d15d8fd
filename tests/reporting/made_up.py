"""Runs and results whose numbers the tests make up."""

import json

import numpy as np
from scipy import special

from pdg_jax.config import Settings, TrainConfig
from pdg_jax.files.storage import write_json
from pdg_jax.store.listing import Job
from pdg_jax.store.records import Fingerprints, PredictorRecord, RunRecord, as_json
from pdg_jax.store.run import Run


def answers(labels, skill, classes=2, seed=0):
    """Probabilities from noisy logits, with `skill` added to the true class's."""
    noise = np.random.default_rng(seed).normal(size=(len(labels), classes))
    return special.softmax(noise + skill * np.eye(classes)[labels], axis=1)


def block_of(accuracy):
    return {"n": 100, "accuracy": accuracy, "majority_rate": 0.4}


def made_up_record(settings, sources="ab"):
    return RunRecord(
        settings=settings,
        method={"name": "erm"},
        requested=as_json(settings) | {"method": {"name": "erm"}},
        predictor=PredictorRecord({}, None, ("x", "y"), (), "none", "none"),
        training_images=dict.fromkeys(sources, 1),
        fingerprints=Fingerprints("", ""),
        method_digest=None,
        notes=(),
    )


def fake(
    root, variant="erm", target="t", seed=0, lr="", also="", validation=0.5, score=0.5, logged=None, curve=None, **train
):
    """A job of a sweep and, unless `score` is None, its finished run."""
    job = Job(variant, [target], seed, {"optim.lr": lr} if lr else {}, also, curve)
    if score is None:
        return job
    run, block = root / job.folder, block_of(validation)
    Run.begin(run, made_up_record(Settings(train=TrainConfig(**{"steps": 2, "eval_every": 1} | train))))
    results = {
        "method": variant,
        "validation_intervals": None,
        "targets_by_group": {},
        "calibration": dict.fromkeys(("positive", "threshold", "distance_threshold")) | {"temperature": 1.0},
        "metric": "accuracy",
        "selected_step": 1,
        "validation": block,
        "validation_domains": {"a": block},
        "notes": [],
    }
    targets = {
        "targets": {target: block_of(score)},
        "target_intervals": {target: {"accuracy": [score - 0.09, score + 0.09]}},
    }
    write_json(run / "results.json", results | targets)
    write_json(
        run / "cost.json",
        {"steps": 1, "seconds": 60 if variant == "erm" else 150, "images": 1, "parameters": 1, "devices": "cpu"},
    )
    rows = [f"{at},{target},x,x,{int(at < round(100 * score))},0.5\n" for at in range(100)]
    (run / "predictions.csv").write_text("path,domain,label,prediction,p_x,p_y\n" + "".join(rows))
    lines = [
        {"step": step + 1, f"{key}/accuracy": value}
        for key, values in (logged or {}).items()
        for step, value in enumerate(values)
    ]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return job
