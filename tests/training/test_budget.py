"""The budget that the methods of a sweep share, and what the recipe leaves PLDG to average."""

import itertools
import types

import pytest

import pdg_jax
from pdg_jax.config import TrainConfig
from pdg_jax.methods import METHODS
from pdg_jax.runs.experiment import Experiment
from pdg_jax.training.budget import averaging_start, budget, steps_per_epoch

CPU, GPUS = types.SimpleNamespace(platform="cpu", size=1), types.SimpleNamespace(platform="gpu", size=4)


@pytest.mark.parametrize("shared", ["small_batch", "full_batch"])
@pytest.mark.parametrize("given", [{}, {"batch_size": 64}, {"epochs": 3}, {"batch_size": 50, "epochs": 2}])
def test_every_method_gets_the_same_batch_and_steps(shared, given):
    methods = [each() for each in METHODS.values()] + [METHODS["pldg"](cluster_epochs=(2,))]
    train = TrainConfig(budget=shared, warm_start=True, average="moving", **given)
    for images, domains, layout in itertools.product((100, 672, 50_000), (1, 3, 5, 17), (CPU, GPUS)):
        assert len({budget(train, method, True, images, domains, layout) for method in methods}) == 1


@pytest.mark.parametrize(("shared", "expected"), [("small_batch", (6, 600)), ("full_batch", (24, 150))])
def test_the_shared_budgets_are_the_recipes(shared, expected):
    assert budget(TrainConfig(budget=shared), METHODS["pldg"](), True, 672, 3, CPU) == expected


def test_the_recipes_pldg_has_erms_steps_and_no_clustering_delays_its_average():
    pldg, erm = (Experiment.parse(pdg_jax.load_config(f"custom:{name}")) for name in ("pldg", "erm"))
    for images in range(24, 4000, 7):
        batch, steps = budget(pldg.settings.train, pldg.method, True, images, 1, CPU)
        assert (batch, steps) == budget(erm.settings.train, erm.method, True, images, 1, CPU)
        assert averaging_start(pldg.method, steps, steps_per_epoch(images, batch)) == 0
