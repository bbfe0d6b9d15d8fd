"""A run or a sweep goes on only with the backbone that it began with, wherever that now lies."""

import dataclasses
import shutil

import pytest

import pdg_jax
from pdg_jax.pretrained.weights import Weights
from pdg_jax.store.run_folder import read_record
from tests.support import ROOT


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", tmp_path / "1"))
    return tmp_path / "1"


@pytest.mark.parametrize("change", [{"mean": (0.1, 0.2, 0.3)}, {"heads": 1}, {"activation": "quick_gelu"}])
def test_a_resume_refuses_the_same_tensors_as_another_model(stored, change):
    weights = Weights.load("weights")
    Weights(dataclasses.replace(weights.architecture, **change), weights.params).save(stored / "weights")
    with pytest.raises(pdg_jax.UserError, match=f"have changed .*: {next(iter(change))} was"):
        pdg_jax.train(read_record(stored / "broken")["requested"], "broken")


def test_an_old_run_is_not_resumed_with_another_optimiser(stored):
    config = read_record(stored / "broken")["requested"]
    config["optim"]["name"] = "sgd"
    with pytest.raises(pdg_jax.UserError, match=r"optim\.name was 'adamw'"):
        pdg_jax.train(config, "broken")
