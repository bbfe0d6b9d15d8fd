"""`model.pretrained` takes a run or a bundle, with its head and prompts where they fit."""

import dataclasses
import json
import logging
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import pdg_jax
from pdg_jax.config import ModelConfig
from pdg_jax.data.dataset import Collection
from pdg_jax.deploy.card import model_card
from pdg_jax.inference.earlier_model import EarlierModel, load_start, read_model, with_inherited
from pdg_jax.inference.predictor import Predictor
from pdg_jax.methods import EPVT, ERM, PLDG, DoPrompt, FastPrompt
from pdg_jax.methods.model import ModelSpec
from pdg_jax.models.arrays import parameters
from pdg_jax.models.classifier import Task
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring import heads as head_fit
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.records import ModelTask
from pdg_jax.store.run import Run
from pdg_jax.store.seen import Seen
from pdg_jax.sweeps import launch
from pdg_jax.training import start
from pdg_jax.training.inheritance import inherit
from pdg_jax.training.plan import build_step, resolve
from tests.support import ROOT, TINY, random_params, tiny_backbone, tiny_config

STORED = ROOT / "tests/stored"


@pytest.fixture(scope="module")
def earlier():
    predictor = Predictor(TINY, {"name": "doprompt"}, ("cat", "dog", "fox"), ("art", "ink", "photo"), "none", "none")
    return EarlierModel(predictor, random_params(predictor.spec.shapes), Seen(), predictor.domains, ModelTask())


def inherited(earlier, method, classes=("cat", "dog", "fox"), domains=("art", "ink", "photo")):
    shapes = ModelSpec(TINY, method, Task(len(classes), len(domains), TINY.width)).shapes
    params, account = inherit(earlier, method, classes, domains, shapes)
    assert {name: each.shape for name, each in params.items()} == {name: shapes[name].shape for name in params}
    return params, " ".join(account)


def test_classes_and_domains_are_matched_by_name_and_new_ones_start_from_the_mean(earlier):
    params, account = inherited(earlier, DoPrompt(), ("Fox", "owl", "cat"), ("photo", "clinic", "ART", "ink"))
    old = earlier.params
    for name in ("head.kernel", "head.bias"):
        np.testing.assert_array_equal(params[name].T, [old[name].T[2], old[name].mean(-1), old[name].T[0]])
    tokens = old["prompts.tokens"]
    np.testing.assert_array_equal(params["prompts.tokens"], [tokens[2], tokens.mean(0), tokens[0], tokens[1]])
    np.testing.assert_array_equal(params["adapter.layers.0.kernel"], old["adapter.layers.0.kernel"])
    for name in ("adapter.layers.1.kernel", "adapter.layers.1.bias"):
        # Four outputs for each domain, one for each token.
        np.testing.assert_array_equal(params[name][..., :4], old[name][..., 8:])
        np.testing.assert_array_equal(params[name][..., 8:], old[name][..., :8])
    for words in (
        "head is reused for Fox, cat",
        "For owl",
        "no longer knows dog",
        "mean prompt for clinic",
        "adapter is",
    ):
        assert words in account


@pytest.mark.parametrize(
    ("method", "classes", "taken", "words"),
    [
        (ERM(), ("cat", "dog"), {"head"}, "prompts are dropped"),
        (DoPrompt(), ("ill", "well"), {"prompts", "adapter"}, "head starts from scratch"),
        (DoPrompt(prompt_length=2), ("cat", "dog"), {"head"}, "earlier ones have 4 token(s)"),
        (FastPrompt(entry_block=1), ("cat", "dog"), {"head"}, "join after 0 block(s)"),
        (DoPrompt(weights_per="prompt"), ("cat", "dog"), {"head", "prompts"}, "adapter starts from scratch"),
    ],
)
def test_what_does_not_fit_starts_from_scratch_and_is_named(earlier, method, classes, taken, words):
    params, account = inherited(earlier, method, classes)
    assert {name.partition(".")[0] for name in params} == taken
    assert words in account


def test_a_class_that_the_earlier_run_never_trained_on_is_new(earlier):
    features = np.random.default_rng(0).normal(size=(20, TINY.width))
    head = head_fit.fit_head(features, np.repeat([0, 2], 10), 3, 1.0, False)
    decayed = {name: 0.9 * each for name, each in head.items()}
    earlier = dataclasses.replace(earlier, params=earlier.params | decayed)
    params, account = inherited(earlier, ERM(), ("cat", "dog", "owl"))
    for name, each in decayed.items():
        mean = each[..., [0, 2]].mean(-1)
        np.testing.assert_array_equal(params[name].T, [each.T[0], mean, mean])
    assert "For dog, owl, which it did not know" in account


def test_every_domain_starts_from_an_adapted_bundles_prompt(earlier):
    method = {"name": "site_prompt", "prompt_width": TINY.width, "entry_block": 1}
    predictor = dataclasses.replace(earlier.predictor, method=method)
    adapted = EarlierModel(predictor, random_params(predictor.spec.shapes), Seen(), predictor.domains, ModelTask())
    params, account = inherited(adapted, FastPrompt(entry_block=1))
    np.testing.assert_array_equal(params["prompts.tokens"], adapted.params["site_prompt.tokens"].repeat(3, 0))
    assert "adapter starts from scratch" in account


def test_inherited_prompts_keep_their_strength(earlier):
    assert inherited(earlier, DoPrompt(gate=True))[0]["prompts.gate"] == 1
    gated = dataclasses.replace(earlier, params=earlier.params | {"prompts.gate": np.full(1, -0.25)})
    assert inherited(gated, DoPrompt(gate=True))[0]["prompts.gate"] == -0.25
    params, account = inherited(gated, DoPrompt())
    assert "prompts.tokens" not in params
    assert "the earlier ones had a gate" in account


def generated(params):
    return params["prompts.shared"] * params["prompts.u"][:, :, None] * params["prompts.v"][:, None]


def test_a_generator_gets_its_prompts_back_and_clusters_get_the_mean(earlier):
    rng = np.random.default_rng(0)
    shapes = {"prompts.shared": (4, 16), "prompts.u": (3, 4), "prompts.v": (3, 16)}
    tokens = generated({name: rng.normal(0, 0.02, shape) for name, shape in shapes.items()}).astype(np.float32)
    earlier = dataclasses.replace(earlier, params=earlier.params | {"prompts.tokens": tokens})
    np.testing.assert_allclose(generated(inherited(earlier, EPVT())[0]), tokens, rtol=1e-3)
    np.testing.assert_allclose(generated(inherited(earlier, PLDG())[0]), [tokens.mean(0)] * 3, rtol=1e-3)


@pytest.mark.parametrize("balanced", [False, True])
def test_the_warm_start_balances_the_data_against_the_inherited_head(balanced):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(40, 5)), np.repeat([0, 1], [30, 10])
    head = {"head.kernel": rng.normal(size=(5, 3)), "head.bias": rng.normal(size=3)}
    fitted = head_fit.refit_head(
        head_fit.Examples(features, labels, np.zeros(40, int), np.arange(40)), head, 0.1, balanced
    )
    errors = np.eye(3)[labels] - softmax(features @ fitted["head.kernel"] + fitted["head.bias"], axis=1)
    errors *= np.array([[2 / 3], [2]])[labels] if balanced else 1
    np.testing.assert_allclose(fitted["head.kernel"] - head["head.kernel"], 0.1 * features.T @ errors, atol=1e-3)
    np.testing.assert_allclose(fitted["head.bias"] - head["head.bias"], 0.1 * errors.sum(0), atol=1e-3)


def validated(run):
    return set(pd.read_csv(run / "validation.csv")["path"])


@pytest.mark.usefixtures("quick_runs")
def test_a_run_continues_from_a_run(clinic, tmp_path, caplog):
    """The new run takes no step, and another seed, which would draw other validation images."""
    caplog.set_level(logging.INFO, "pdg_jax")
    first, run = shutil.copytree(clinic[0], tmp_path / "private"), tmp_path / "run"
    keys = {"data.path": clinic[1], "seed": 1, "data.classes": "ill,healthy", "train.probe_c": 1e-9}
    config = tiny_config("probe", keys | {"model.pretrained": first, "model.image_size": 16})
    results = pdg_jax.train(config, run)

    old, new = (Checkpoints(each).arrays("selected") for each in (first, run))
    np.testing.assert_allclose(new["head.kernel"], old["head.kernel"][:, ::-1], atol=1e-5)
    np.testing.assert_array_equal(new["backbone.blocks.1.up.kernel"], old["backbone.blocks.1.up.kernel"])
    assert "It trained at 12 pixels, and model.image_size is 16. The head is reused for ill, healthy." in caplog.text

    assert validated(run) == validated(first)
    assert results["calibration"]["positive"] == "ill"
    assert len(Run(run).seen().tensors["training"]) == 3 * 32
    card = model_card(Run(run), True)
    assert "started from an earlier pdg" in card
    assert "private" not in card

    config.model.pretrained = str(first.rename(tmp_path / "moved"))
    (run / "results.json").unlink()
    assert pdg_jax.train(config, run) == results
    config.model.pretrained = str(pdg_jax.convert(tmp_path / "moved", tmp_path / "backbone"))
    with pytest.raises(pdg_jax.UserError, match=r"weights at model\.pretrained have changed"):
        pdg_jax.train(config, run)


def test_the_warm_start_reads_the_features_of_inherited_prompts(clinic, monkeypatch):
    keys = {"data.path": clinic[1], "data.target": "poster", "model.pretrained": clinic[0], "train.warm_start": True}
    experiment, model = Experiment.parse(tiny_config("doprompt", keys)), pdg_jax.load_model(clinic[0])
    dataset = Collection.load(experiment.settings.data, 12).split(experiment.settings.data, seed=0)
    step = build_step(resolve(experiment, dataset, model.layout), model.predictor, dataset, model.layout)
    weights, _, earlier = load_start(experiment.settings.model)
    fitted_on = []
    monkeypatch.setattr(start, "fit_probe", lambda examples, *_: fitted_on.append(examples.features) or {})
    taken = inherit(earlier, step.method, model.classes, dataset.sources, step.spec.shapes)[0]
    state = start.first_state(step, weights, taken, dataset)
    jax.tree.map(np.testing.assert_array_equal, state.params, model.params)
    pixels = model.pixels(dataset.manifest.rows["file"].iloc[dataset.train_rows[:2]].tolist())
    np.testing.assert_allclose(fitted_on[0][:2], jax.jit(lambda: model.module.predict(pixels).features)(), atol=1e-5)


def test_a_site_that_trained_the_earlier_model_cannot_be_the_target(clinic, tmp_path):
    config = tiny_config("probe", {"data.path": clinic[1], "data.target": "chalk", "model.pretrained": clinic[0]})
    with pytest.raises(pdg_jax.UserError, match=r"40 of the 40 images of chalk .* None is left to score"):
        pdg_jax.train(config, tmp_path / "run")


def test_a_model_that_cannot_tell_what_it_saw_marks_those_that_follow(clinic):
    data = Experiment.parse(tiny_config("erm", {"data.path": clinic[1]})).settings.data
    dataset = Collection.load(data, 12).split(data, seed=1)
    assert Seen.of(dataset, [Run(clinic[0]).seen()]).complete
    assert not Seen.of(dataset, [Seen.of(dataset, [Seen()])]).complete


@pytest.mark.usefixtures("quick_runs")
def test_the_task_and_the_input_are_inherited_unless_they_are_given(clinic, tmp_path, monkeypatch):
    table = pd.read_csv(clinic[1]).rename(columns={"label": "dx", "domain": "hospital"})
    table.assign(path=[clinic[1].parent / each for each in table["path"]]).to_csv(tmp_path / "t.csv", index=False)
    task = {"classes": "ill,healthy", "positive": "ill", "group_rule": "worst", "preprocess": "shades_of_grey"}
    task |= {"label_column": "dx", "domain_column": "hospital", "flips": "horizontal"}
    keys = {f"data.{key}": value for key, value in task.items()} | {"data.path": tmp_path / "t.csv"}
    pdg_jax.train(tiny_config("probe", keys | {"train.sensitivity": 0.8}), tmp_path / "run")

    def settings(earlier, keys):
        config = pdg_jax.load_config("custom", {"data.path": tmp_path / "t.csv", "model.pretrained": earlier} | keys)
        return with_inherited(Experiment.parse(config)).settings

    for earlier in (tmp_path / "run", pdg_jax.export(tmp_path / "run", tmp_path / "bundle")):
        inherited = settings(earlier, {})
        assert ({key: getattr(inherited.data, key) for key in task}, inherited.model.image_size) == (task, 12)
        assert inherited.train.sensitivity == 0.8
    monkeypatch.setattr(launch, "carry_out", lambda task, *_: pdg_jax.train(task.config, task.folder))
    keys = {"data.path": tmp_path / "t.csv", "model.pretrained": earlier}
    (run,) = pdg_jax.sweep("custom:probe", tmp_path / "sweep", overrides=keys)
    assert Run(run).settings.data.label_column == "dx"
    given = settings(earlier, {"data.flips": "none", "data.positive": "ill", "train.sensitivity": 0.5})
    assert (given.data.flips, given.train.sensitivity) == ("none", 0.5)
    assert settings(earlier, {"data.positive": "healthy"}).train.sensitivity == 0
    given = settings(earlier, {"data.preprocess": "none", "model.image_size": 224})
    assert (given.data.preprocess, given.model.image_size) == ("none", 224)
    another_task = settings(earlier, {"data.path": "synthetic:shapes:2"})
    assert (another_task.data.classes, another_task.data.positive) == ("", "")
    assert (another_task.data.flips, another_task.train.sensitivity) == ("auto", 0)


def test_create_model_gives_the_earlier_model_again(clinic, caplog):
    model = pdg_jax.create_model("doprompt", clinic[0], classes=2, domains=3, image_size=12)
    jax.tree.map(np.testing.assert_array_equal, parameters(model), Checkpoints(clinic[0]).arrays("selected"))
    assert "whose outputs are healthy, ill, in that order" in caplog.text


def test_create_model_matches_the_head_to_classes_that_are_named(clinic):
    stored = Checkpoints(clinic[0]).arrays("selected")["head.kernel"]
    swapped, other = (
        parameters(pdg_jax.create_model("erm", clinic[0], classes=names, image_size=12))["head.kernel"]
        for names in (["ill", "healthy"], ["cat", "dog"])
    )
    np.testing.assert_array_equal(swapped, stored[:, ::-1])
    drawn = pdg_jax.create_model("erm", tiny_backbone(), classes=2, image_size=12)
    np.testing.assert_array_equal(other, parameters(drawn)["head.kernel"])


@pytest.mark.parametrize(("run", "bundle"), [("1/sweep/pldg--b--seed0", "1/bundle"), ("2/run", "2/bundle")])
def test_a_stored_run_and_its_bundle_are_one_start(run, bundle, tmp_path):
    starts = [load_start(ModelConfig(str(STORED / each), image_size=16)) for each in (run, bundle)]
    assert starts[0].fingerprint == starts[1].fingerprint
    assert starts[1].weights.params["positions"].shape == (17, 8)
    assert {"head.kernel", "prompts.tokens"} < set(starts[1].earlier.params)
    converted = Weights.load(str(pdg_jax.convert(STORED / bundle, tmp_path)))
    assert converted.fingerprint == read_model(str(STORED / run))[0].fingerprint


def test_a_users_method_is_not_imported(clinic, tmp_path):
    run = shutil.copytree(clinic[0], tmp_path / "run")
    record = json.loads((run / "config.json").read_text())
    record["predictor"]["method"]["name"] = "lost.py:Mine"
    (run / "config.json").write_text(json.dumps(record))
    assert read_model(str(run))[1].predictor.has_own_code


def test_what_cannot_be_continued_is_named(tmp_path):
    cut = shutil.copytree(STORED / "2/bundle", tmp_path / "bundle")
    (cut / "model.safetensors").write_bytes(b"")
    for folder, message in [
        (STORED / "1/sweep", "is a sweep. Give the folder of one of its runs"),
        (STORED / "2/broken", "has not finished"),
        (cut, "model.safetensors is damaged"),
    ]:
        with pytest.raises(pdg_jax.UserError, match=message):
            load_start(ModelConfig(str(folder), image_size=8))
    with pytest.raises(pdg_jax.UserError, match="Leave out --heads"):
        pdg_jax.convert(STORED / "2/bundle", tmp_path / "out", heads=4)


def test_data_that_the_earlier_model_trained_on_cannot_validate_and_the_refusal_says_so(clinic, tmp_path):
    run, table, _ = clinic
    rows = pd.read_csv(table).query("domain != 'poster'")
    rows = rows[~rows["path"].isin(pd.read_csv(run / "validation.csv")["path"])]
    rows.assign(path=[table.parent / each for each in rows["path"]]).to_csv(tmp_path / "t.csv", index=False)
    keys = {"data.path": tmp_path / "t.csv", "data.target": "", "model.pretrained": run}
    with pytest.raises(pdg_jax.UserError, match="trained the earlier model, as nearly all of these did"):
        pdg_jax.train(tiny_config("probe", keys), tmp_path / "run")
