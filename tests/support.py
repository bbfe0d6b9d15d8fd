"""A tiny model, tiny data, and ways to run and stop them."""

import functools
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pdg_jax
from pdg_jax.data.readers.synthetic import shapes_folder
from pdg_jax.errors import Interrupted
from pdg_jax.files.storage import building, cache_folder, digest_of
from pdg_jax.methods.base import Batch
from pdg_jax.methods.model import ModelSpec
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.classifier import Task
from pdg_jax.pretrained.weights import Weights
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import read_metrics
from pdg_jax.training.journal import Journal

ROOT = Path(__file__).parent.parent
TINY = Architecture(width=16, depth=2, heads=2, mlp_width=32, patch_size=4, image_size=12)


def random_params(shapes, seed=0):
    """Biases and norms are perturbed too, so that they count."""
    rng = np.random.default_rng(seed)
    return {
        name: (name.endswith("scale") + rng.normal(0, 0.2 if each.ndim > 1 else 0.1, each.shape)).astype(np.float32)
        for name, each in shapes.items()
    }


def random_weights(architecture=TINY):
    return Weights(architecture, random_params(backbone_binder(architecture).shapes))


def tiny_backbone():
    folder = cache_folder("tests") / "backbone"
    with building(folder) as scratch:
        if scratch:
            random_weights().save(scratch)
    return str(folder)


def tiny_keys(keys=None):
    """A miniature of the demo: 96 training images, so an epoch is 4 steps."""
    return {
        "data.path": "synthetic:shapes:10",
        "data.augmentation": "none",
        "model.pretrained": tiny_backbone(),
        "model.image_size": 12,
        "train.steps": 12,
        "train.batch_size": 24,
        "train.log_every": 1,
        "train.eval_every": 6,
        "optim.lr": 1e-2,
        "optim.head_lr": 1e-2,
        "optim.warmup_steps": 2,
        **(keys or {}),
    }


def tiny_config(method="erm", keys=None):
    return pdg_jax.load_config(f"demo:{method}", tiny_keys(keys))


def flags(keys=None):
    return [f"--config.{key}={value}" for key, value in tiny_keys(keys).items()]


def command(*arguments):
    return [sys.executable, "-m", "pdg_jax.main", *map(str, arguments)]


def shell_script(path, body):
    """It runs in its own folder."""
    path.write_text(f'#!/bin/sh\ncd "{path.parent}"\n{body}\n')
    path.chmod(0o755)
    return str(path)


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


def after_step(step, action):
    """Patches the loop so that `action` happens once this step has been sent to the device."""
    advance = Journal.advance

    def advance_then_act(self, done):
        advance(self, done)
        if done == step:
            action()

    return mock.patch.object(Journal, "advance", advance_then_act)


def train_until(step, config, run):
    with after_step(step, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(Interrupted):
        pdg_jax.train(config, run)


def losses_until(step, config, run):
    """Saves nothing: on several devices, Orbax compiles a program for each device's part of each shape."""
    with mock.patch.object(Checkpoints, "save"):
        train_until(step, config, run)
    return losses_of(run)


def record_of(run):
    """Its config.json, as a user would read it."""
    return json.loads(Path(run, "config.json").read_text())


def run_with(folder, **parts):
    """The run in `folder`, as if it had this `record` or these `results`."""
    run = Run(folder)
    vars(run).update(parts)
    return run


def weights_of(run):
    stored = Checkpoints(run)
    return [digest_of(stored.arrays(name)) for name in ("state", "selected")]


def losses_of(run):
    return [line["loss"] for line in read_metrics(run)]


def picture(path, seed=0, size=(20, 16), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return path


def shapes_copy(root, count=10):
    return Path(shutil.copytree(shapes_folder(f"shapes:{count}"), root / "shapes"))


def clinic_table(root):
    """Crosses are ill and discs are well. Each patient has two images."""
    rows = [
        (file.relative_to(root).as_posix(), label, file.parts[-3], f"patient-{file.parts[-3]}-{label}-{index // 2}")
        for tree in [shapes_copy(root, 20)]
        for shape, label in (("cross", "ill"), ("disc", "healthy"))
        for index, file in enumerate(sorted(tree.glob(f"*/{shape}/*")))
    ]
    pd.DataFrame(rows, columns=["path", "label", "domain", "group"]).to_csv(root / "labels.csv", index=False)
    return root / "labels.csv"


class Case:
    """A method on the tiny ViT, with random parameters and a balanced batch of 3 domains x 4 rows."""

    def __init__(self, method, dropout=0.0, **task):
        self.method, self.task = method, Task(**{"classes": 4, "domains": 3, "width": TINY.width} | task)
        self.spec = ModelSpec(TINY, method, self.task, dropout)
        self.params, self.state = random_params(self.spec.shapes), method.initial_state(self.task)
        self.images = np.random.default_rng(1).normal(size=(12, 12, 12, 3)).astype(np.float32)
        self.labels, self.domains = np.array([0, 1, 2, 0, 1, 1, 0, 2, 3, 0, 0, 1]), np.repeat(np.arange(3), 4)
        self.key = jax.random.key(2)
        self.batch = Batch(*map(jnp.asarray, (self.images, self.labels, self.domains)), jax.random.split(self.key, 12))

    def bind(self, params=None):
        return self.spec.bind(jax.tree.map(jnp.asarray, params or self.params))

    def outcome(self, params=None, step=0):
        batch = self.method.prepare(self.batch, self.task, self.key)
        return self.method.loss(self.bind(params), self.state, batch, jnp.asarray(step), self.key)

    def loss(self, step=0):
        return float(jax.jit(lambda params: self.outcome(params, step)[0])(self.params))

    def gradients(self, term=None, step=0):
        def chosen(params):
            loss, _, terms = self.outcome(params, step)
            return terms[term] if term else loss

        return jax.device_get(jax.jit(jax.grad(chosen))(self.params))

    @functools.cached_property
    def features(self):
        return np.asarray(jax.jit(lambda: self.bind().backbone(self.batch.images))(), np.float64)

    def head(self, features):
        return features @ self.params["head.kernel"] + self.params["head.bias"]
