"""A run or a sweep resumes only with the backbone that it began with, wherever that now lies."""

import dataclasses
import shutil
import subprocess
import sys

import pytest

import pdg_jax
from pdg_jax.config import ModelConfig
from pdg_jax.inference.earlier_model import load_start
from pdg_jax.pretrained.weights import Weights
from pdg_jax.store.run import Run
from tests.support import ROOT, record_of


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", tmp_path / "1"))
    return tmp_path / "1"


@pytest.mark.parametrize("change", [{"mean": (0.1, 0.2, 0.3)}, {"heads": 1}, {"activation": "quick_gelu"}])
def test_a_resumed_run_keeps_the_architecture_that_it_began_with(stored, change, caplog):
    weights, config = Weights.load("weights"), ModelConfig("weights")
    Weights(dataclasses.replace(weights.architecture, **change), weights.params).save(stored / "weights")
    assert load_start(config, Run(stored / "broken")).weights.architecture == weights.architecture
    assert f"differently: {next(iter(change))} was" in caplog.text


def test_a_resume_refuses_other_tensors(stored):
    weights = Weights.load("weights")
    Weights(weights.architecture, {name: each + 1 for name, each in weights.params.items()}).save(stored / "weights")
    with pytest.raises(pdg_jax.UserError, match=r"weights at model\.pretrained have changed"):
        pdg_jax.train(record_of("broken")["requested"], "broken")


def test_an_old_run_is_not_resumed_with_another_optimiser(stored):
    config = record_of(stored / "broken")["requested"]
    config["optim"]["name"] = "sgd"
    with pytest.raises(pdg_jax.UserError, match=r"optim\.name was 'adamw'"):
        pdg_jax.train(config, "broken")


def test_train_can_check_the_data_before_orbax_is_imported():
    code = "import sys, pdg_jax.commands.train; sys.exit('orbax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
