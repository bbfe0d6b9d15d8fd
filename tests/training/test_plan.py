"""What a run chooses when the config leaves it open."""

import types

import pytest

from pdg_jax.config import TrainConfig
from pdg_jax.data.dataset import Collection
from pdg_jax.devices.mesh import Layout
from pdg_jax.methods import method_class
from pdg_jax.runs.experiment import Experiment
from pdg_jax.training.plan import averaging_start, budget, resolve
from tests.support import tiny_config


@pytest.mark.parametrize(
    ("method", "train", "images", "devices", "expected"),
    [
        ("erm", {}, 672, ("cpu", 1), (6, 600)),
        ("erm", {}, 672, ("gpu", 1), (6, 600)),
        ("doprompt", {}, 1500, ("cpu", 1), (12, 625)),
        ("erm", {}, 672, ("gpu", 8), (24, 150)),
        ("erm", {}, 9600, ("cpu", 1), (24, 2000)),
        ("erm", {}, 10**6, ("gpu", 1), (63, 5000)),
        ("coral", {}, 672, ("cpu", 1), (24, 150)),
        ("erm", {"warm_start": False}, 672, ("cpu", 1), (24, 150)),
        ("erm", {"steps": 7}, 672, ("cpu", 1), (24, 7)),
        ("erm", {"epochs": 2}, 672, ("cpu", 1), (24, 56)),
        ("erm", {"batch_size": 13}, 672, ("cpu", 1), (12, 280)),
        ("pldg", {"average": "moving"}, 672, ("cpu", 1), (6, 560)),
        ("pldg", {"average": "moving"}, 300, ("cpu", 1), (6, 600)),
        ("pldg", {"average": "moving", "steps": 150}, 672, ("cpu", 1), (24, 150)),
        ("pldg", {}, 672, ("cpu", 1), (6, 600)),
    ],
)
def test_the_batch_and_the_steps_follow_the_data_and_the_devices(method, train, images, devices, expected):
    layout = types.SimpleNamespace(platform=devices[0], size=devices[1])
    config = TrainConfig(**{"warm_start": True} | train)
    assert budget(config, method_class(method)(), True, images, 3, layout) == expected


@pytest.mark.parametrize(("batch", "rate"), [(6, 1e-5), (24, 2e-5), (96, 2e-5)])
def test_the_rate_falls_with_a_small_batch(batch, rate):
    keys = {"train.batch_size": batch, "optim.lr": "auto", "model.tune": "auto"}
    experiment = Experiment.parse(tiny_config("erm", keys))
    data = experiment.settings.data
    dataset = Collection.load(data, 12).split(data, 0)
    assert resolve(experiment, dataset, Layout.create(1)).settings.optim.lr == rate


def test_a_run_that_chooses_its_steps_averages_an_epoch_after_its_last_clustering():
    layout, method = types.SimpleNamespace(platform="cpu", size=1), method_class("pldg")()
    for images in range(24, 4000, 7):
        batch, steps = budget(TrainConfig(warm_start=True, average="moving"), method, True, images, 1, layout)
        assert steps - averaging_start(method, steps, images // batch) >= images // batch


def test_the_average_begins_with_the_first_update_after_the_last_clustering():
    keys = {"train.average": "moving", "train.average_from": 1, "train.steps": 500, "method.cluster_epochs": "0,2"}
    experiment = Experiment.parse(tiny_config("pldg", keys))
    dataset = Collection.load(experiment.settings.data, 12).split(experiment.settings.data, 0)
    train = resolve(experiment, dataset, Layout.create(1)).settings.train
    assert train.average_from == 2 * (len(dataset.train_rows) // train.batch_size) + 1
