"""Which step's weights, and which clusters, a run keeps."""

import types

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import pdg_jax
from pdg_jax.config import TrainConfig
from pdg_jax.data.dataset import Collection
from pdg_jax.devices.mesh import Layout
from pdg_jax.labels import LabelSpace
from pdg_jax.methods import ERM
from pdg_jax.models.classifier import Task
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.training import reclustering
from pdg_jax.training.plan import resolve
from pdg_jax.training.selection import Selection
from tests.support import TINY, tiny_config, tiny_keys, train_until

pytestmark = pytest.mark.usefixtures("quick_runs")


def test_the_best_steps_weights_and_clusters_are_kept_through_a_resume(tmp_path, monkeypatch):
    """Step 6 scores best. It lies between the clusterings after 4 and 8 updates, which differ."""
    seen, evaluate = {}, Selection.evaluate

    def scripted(self, state, done):
        seen[done] = np.array(state.params["head.kernel"]), np.array(state.clusters)
        self._validate = lambda model: ({3: 0.5, 6: 0.9, 9: 0.9, 12: 0.7}[done], 1.0)
        return evaluate(self, state, done)

    def shifted(features, count, seed, layout, previous):
        return np.arange(len(features), dtype=np.int32) % count if previous is None else (previous + 1) % count

    monkeypatch.setattr(Selection, "evaluate", scripted)
    monkeypatch.setattr(reclustering, "cluster", shifted)
    config = tiny_config("mmld", {"train.eval_every": 3, "method.discriminator_width": 8})
    train_until(10, config, tmp_path)
    assert pdg_jax.train(config, tmp_path)["selected_step"] == 6
    kept = Checkpoints(tmp_path).arrays("selected")["head.kernel"]
    assert [step for step, (kernel, _) in seen.items() if np.array_equal(kernel, kept)] == [6]
    written = pd.read_csv(tmp_path / "clusters.csv")["cluster"]
    assert [step for step, (_, clusters) in seen.items() if np.array_equal(clusters, written)] == [6]


@pytest.mark.parametrize("pool", [False, True])
def test_a_mean_over_domains_is_called_so_once(pool, caplog):
    caplog.set_level("INFO", "pdg_jax")
    settings = types.SimpleNamespace(train=TrainConfig(pool_validation=pool))
    step = types.SimpleNamespace(settings=settings, layout=Layout.create(), architecture=TINY)
    selection = Selection(step, None, types.SimpleNamespace(parts=types.SimpleNamespace(validation={})))
    rows, labels = pd.DataFrame({"domain": list("aaab")}), np.array([0, 0, 0, 1])
    table = PredictionTable.of_logits(np.tile([1.0, 0], (4, 1)), LabelSpace(("x", "y")), rows=rows, labels=labels)
    assert [selection._validate(table)[0] for _ in range(2)] == [0.75 if pool else 0.5] * 2
    assert caplog.text.count("validation/accuracy is the mean over the source domains") == (0 if pool else 1)


def selected(scores, **keys):
    """The step and the weight that are kept. The raw weight is the step, and its average is minus that."""
    config = TrainConfig(steps=len(scores), eval_every=1, **keys)
    step = types.SimpleNamespace(
        settings=types.SimpleNamespace(train=config),
        layout=Layout.create(),
        architecture=TINY,
        method=ERM(),
        task=Task(2, 1, 1, steps=len(scores)),
        compiled_finished=lambda state: state.params,
    )
    selection = Selection(
        step, None, types.SimpleNamespace(parts=types.SimpleNamespace(validation={"a": [0]}), offsets=None)
    )
    selection._outputs = selection._table = lambda *_: None
    for done, score in enumerate(scores, 1):
        state = types.SimpleNamespace(params={"w": jnp.float32(done)}, average={"w": jnp.float32(-done)})
        selection._validate = lambda model, score=score: (score, 1 - score)
        selection.evaluate(state, done)
        if selection.ended:
            break
    kept, weights = selection.selected(state, done, final=True)
    return kept, weights["w"]


@pytest.mark.parametrize(
    ("scores", "keys", "expected"),
    [
        ([0.9, 0.9, 0.9, 0.8], {}, (1, 1)),
        ([0.9, 0.9, 0.9, 0.8], {"average": "moving", "average_from": 2}, (3, -3)),
        ([1.0, 0.5, 0.6, 0.5], {"average": "moving", "average_from": 2}, (3, -3)),
        ([1.0, 0.9, 0.5, 0.6, 0.5, 0.9], {"average": "moving", "average_from": 3, "patience": 1}, (4, -4)),
    ],
)
def test_weights_from_before_a_moving_average_are_never_kept(scores, keys, expected):
    assert selected(scores, **keys) == expected


def test_swad_says_when_it_found_no_valley(caplog):
    assert selected([0.1, 0.2, 0.3, 0.4], average="swad") == (4, -4)
    assert "SWAD found no valley" in caplog.text


def test_swad_says_when_it_keeps_raw_weights(caplog, monkeypatch):
    monkeypatch.setattr("pdg_jax.training.selection.averaging_start", lambda *_: 2)
    assert selected([0.1, 0.2], average="swad") == (2, 2)
    assert "raw weights are kept" in caplog.text


def resolved(config):
    experiment = Experiment.parse(config)
    data = experiment.settings.data
    return resolve(experiment, Collection.load(data, 12).split(data, 0), Layout.create()).settings.train


def test_swad_says_that_it_does_not_use_patience(caplog):
    resolved(tiny_config("erm", {"train.average": "swad", "train.patience": 2}))
    assert "train.patience is not used with SWAD" in caplog.text


def test_default_custom_is_the_measured_recipe():
    """docs/results.md: 600 steps of 6, averaged over the last three quarters, and scored at the end."""
    keys = {key: tiny_keys()[key] for key in ("data.path", "model.pretrained", "model.image_size")}
    train = resolved(pdg_jax.load_config("custom", keys | {"data.target": "poster"}))
    assert (train.steps, train.batch_size, train.average_from, train.eval_every) == (600, 6, 151, 600)
