"""Each option survives a resume bit for bit, and exports. They are tried a few at a time."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import pdg_jax
from pdg_jax.data.images import decoding
from pdg_jax.scoring.heads import fit_head
from tests.support import random_weights, tiny_config, train_until, weights_of

pytestmark = pytest.mark.usefixtures("quick_runs")

OPTIONS = {
    "epvt": {
        "train.average": "moving",
        "train.average_from": 3,
        "model.tune": "attention",
        "train.warm_start": True,
        "data.augmentation": "gentle",
        "model.test_flips": "auto",
        "data.balance": "weights",
        "method.adapter": False,
    },
    "erm": {
        "train.average": "swad",
        "train.eval_every": 1,
        "train.miro": 0.1,
        "optim.layer_decay": 0.6,
        "data.stain_jitter": 0.1,
        "data.preprocess": "shades_of_grey",
        "data.balance": "sampling",
    },
    "fastprompt": {
        "model.tune": "lora",
        "data.augmentation": "trivial",
        "data.flips": "horizontal",
        "model.test_flips": "auto",
        "data.amplitude_mix": 0.5,
        "data.preprocess": "fundus",
        "method.entry_block": 1,
        "method.domains": "discovered",
        "method.cluster_block": "auto",
        "method.cluster_statistic": "auto",
    },
}


@pytest.mark.parametrize("method", OPTIONS)
def test_resumes_and_exports(method, tmp_path):
    config = tiny_config(method, OPTIONS[method])
    results = pdg_jax.train(config, tmp_path / "whole")
    train_until(7, config, tmp_path / "parts")
    assert pdg_jax.train(config, tmp_path / "parts") == results
    assert weights_of(tmp_path / "parts") == weights_of(tmp_path / "whole")
    flips = {"gentle": "both", "trivial": "horizontal", "none": "none"}[config.data.augmentation]
    assert pdg_jax.load_model(tmp_path / "whole").predictor.flips == flips

    bundle, table = (
        pdg_jax.export(tmp_path / "parts", tmp_path / "bundle"),
        pd.read_csv(tmp_path / "whole/predictions.csv"),
    )
    pixels = np.stack([decoding.load(path, 12, config.data.preprocess) for path in table["path"]])
    found = onnxruntime.InferenceSession(bundle / "model.onnx").run(["probabilities"], {"images": pixels})[0]
    np.testing.assert_allclose(found, table.filter(like="p_"), atol=1e-4)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_warm_start_gives_logistic_regressions_probabilities(classes):
    features, labels = np.random.default_rng(0).normal(size=(60, 5)), np.arange(60) % classes
    head = fit_head(features, labels, classes + 1, c=0.5, balanced=False)
    odds = np.exp(features @ head["head.kernel"] + head["head.bias"])
    expected = LogisticRegression(C=0.5).fit(features, labels).predict_proba(features)
    np.testing.assert_allclose((odds / odds.sum(1, keepdims=True))[:, :classes], expected, atol=1e-5)


def test_the_probe_learns_and_leaves_the_backbone_alone(tmp_path):
    results = pdg_jax.train(tiny_config("probe", {"train.probe_c": 100}), tmp_path / "run")
    assert results["validation"]["accuracy"] > 0.4
    params = pdg_jax.load_model(pdg_jax.export(tmp_path / "run", tmp_path / "bundle")).params
    assert all(np.array_equal(params[f"backbone.{name}"], each) for name, each in random_weights().params.items())


def test_a_soup_is_the_mean_of_runs_that_share_a_start(tmp_path):
    runs = [tmp_path / name for name in ("a", "b", "c")]
    for run, keys in zip(runs, ({}, {"train.select": "last", "train.steps": 6}, {"seed": 1}), strict=True):
        pdg_jax.train(tiny_config("erm", keys), run)
    with pytest.raises(pdg_jax.UserError, match="differs in seed"):
        pdg_jax.soup(runs, tmp_path / "soup")
    results = pdg_jax.soup(runs[:2], tmp_path / "soup")
    assert pdg_jax.evaluate(tmp_path / "soup") == results
    for taken in (tmp_path / "soup", runs[2]):
        with pytest.raises(pdg_jax.UserError, match="already holds"):
            pdg_jax.soup(runs[:2], taken)
    (tmp_path / "soup/results.json").unlink()
    assert pdg_jax.soup(runs[:2], tmp_path / "soup") == results
    bundle = pdg_jax.export(tmp_path / "soup", tmp_path / "bundle")
    first, second, mean = (pdg_jax.load_model(each).params["head.kernel"] for each in (*runs[:2], bundle))
    assert not np.allclose(first, second)
    np.testing.assert_allclose(mean, (first + second) / 2)


def test_a_soup_of_runs_with_other_augmentation_keeps_the_flips_that_all_have(tmp_path):
    runs = [tmp_path / name for name in ("gentle", "none")]
    for run in runs:
        pdg_jax.train(tiny_config("probe", {"data.augmentation": run.name, "model.test_flips": "auto"}), run)
    results = pdg_jax.soup(runs, tmp_path / "soup")
    flips = [pdg_jax.load_model(each).predictor.flips for each in (*runs, tmp_path / "soup")]
    assert flips == ["both", "none", "none"]
    assert pdg_jax.evaluate(tmp_path / "soup") == results


def test_only_the_recipe_gates_prompts_and_only_ours(tmp_path):
    for method in ("doprompt", "epvt", "pldg"):
        assert pdg_jax.load_config(f"custom:{method}").method.gate
        assert not pdg_jax.load_config(f"pacs:{method}").method.gate
    (tmp_path / "mine.py").write_text(
        "import dataclasses, pdg_jax.methods\n@dataclasses.dataclass(frozen=True)\n"
        "class Mine(pdg_jax.methods.DoPrompt): ..."
    )
    assert not pdg_jax.load_config(f"custom:{tmp_path}/mine.py:Mine").method.gate


def test_a_gate_trains_and_ships(tmp_path):
    keys = {"method.gate": True, "train.average": "moving", "train.average_from": 2, "train.steps": 4}
    pdg_jax.train(tiny_config("pldg", keys), tmp_path / "run")
    model = pdg_jax.load_model(pdg_jax.export(tmp_path / "run", tmp_path / "bundle"))
    assert model.params["prompts.gate"] != 0
    pixels = np.random.default_rng(0).integers(256, size=(3, 12, 12, 3), dtype=np.uint8)
    (served,) = onnxruntime.InferenceSession(tmp_path / "bundle/model.onnx").run(["probabilities"], {"images": pixels})
    np.testing.assert_allclose(served, model.predict(pixels), atol=1e-4)


def test_the_recommended_recipe_is_one_switch_and_customs_default():
    papers, switched = pdg_jax.load_config("pacs"), pdg_jax.load_config("pacs", recipe="recommended")
    custom = pdg_jax.load_config("custom")
    assert (papers.train.average, papers.model.tune, papers.optim.lr) == ("none", "all", 5e-6)
    assert (switched.train.average, switched.data.augmentation) == (custom.train.average, custom.data.augmentation)
    assert (switched.train.steps, switched.model.pretrained) == (papers.train.steps, papers.model.pretrained)
