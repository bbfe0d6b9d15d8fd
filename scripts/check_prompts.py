"""Shows what a prompt run's prompts do at its target: its score with the adapter's prompt, the mean prompt and none.

    python scripts/check_prompts.py RUN...

It also prints how sure the adapter is there, and how far its prompt moves the features, as a share of their length.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import pdg_jax
from pdg_jax.data.loader import PlainImages
from pdg_jax.data.splits import joined
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.devices.passes import BatchedForward
from pdg_jax.models.arrays import Params
from pdg_jax.models.prompts import adapt
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.run import Run


def measure(run: Path) -> None:
    stored, trained = Run(run), pdg_jax.load_model(run)
    predictor, metric = trained.predictor, stored.settings.train.metric

    def outputs_of(params: Params, images: jax.Array) -> dict[str, Any]:
        """Each is the mean over the run's flips."""
        model, views = predictor.spec.bind(params), predictor.views(images)
        x, prompts = model.backbone.embed(views.reshape(-1, *views.shape[2:])), model.prompts()
        z = model.backbone.encode(x)
        q, scores = adapt(model.adapter, z, prompts)
        gate = params.get("prompts.gate", 1)
        adapted, averaged = (z + gate * (model.backbone.encode(x, prompt) - z) for prompt in (q, prompts.mean(0)))
        found = {
            "adapter's prompt": model.head(adapted),
            "mean prompt": model.head(averaged),
            "no prompt": model.head(z),
            "largest weight": jax.nn.softmax(scores, axis=1).mean(2).max(1),
            "shift": jnp.linalg.norm(adapted - z, axis=1) / jnp.linalg.norm(z, axis=1),
        }
        return {name: each.reshape(*views.shape[:2], *each.shape[1:]).mean(1) for name, each in found.items()}

    dataset = own_dataset(stored)
    rows = joined(dataset.parts.targets)
    forward = BatchedForward(outputs_of, predictor.architecture, trained.layout)
    outputs = forward.over(trained.placed, PlainImages(dataset.prepared.records, rows))
    weight, shift = outputs.pop("largest weight").mean(), outputs.pop("shift").mean()
    print(f"{run}: the adapter's largest weight is {weight:.2f}, and its prompt moves the features by {shift:.2f}.")
    if "prompts.gate" in trained.params:
        print(f"  The gate is {trained.params['prompts.gate'][0]:.2f}.")
    for name, logits in outputs.items():
        scores = PredictionTable.of_logits(logits, predictor.space, labels=dataset.labels[rows])
        print(f"  {metric} with {name}: {100 * scores.block()[metric]:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    enable_compilation_cache()
    for run in parser.parse_args().runs:
        measure(run)


if __name__ == "__main__":
    main()
