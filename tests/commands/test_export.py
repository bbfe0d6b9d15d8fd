import ast
import dataclasses
import json
import re
import shutil
import subprocess
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from msgspec.structs import replace

import pdg_jax
from pdg_jax.data.images import decoding
from pdg_jax.deploy.card import model_card
from pdg_jax.deploy.onnx_graph import Untranslatable, to_onnx
from pdg_jax.files.storage import read_tensors
from pdg_jax.pretrained.weights import Weights
from pdg_jax.store.run import Run
from tests.support import ROOT, run_with, tiny_config


@pytest.fixture(scope="module")
def bundle(clinic, tmp_path_factory):
    return pdg_jax.export(clinic[0], tmp_path_factory.mktemp("export") / "bundle")


@pytest.mark.parametrize("count", [1, 5, 40])
def test_both_graphs_give_the_runs_answers_at_any_batch_size(clinic, bundle, count):
    table = pd.read_csv(clinic[0] / "predictions.csv")[:count]
    pixels = np.stack([decoding.load(clinic[1].parent / path, 12) for path in table["path"]])
    onnx.checker.check_model(bundle / "model.onnx", full_check=True)
    names = ["probabilities", "domain_weights", "distance"]
    served = onnxruntime.InferenceSession(bundle / "model.onnx").run(names, {"images": pixels})
    exported = jax.export.deserialize(bytearray((bundle / "model.stablehlo").read_bytes())).call(pixels)
    for probabilities, weights, distance in (served, map(exported.get, names)):
        np.testing.assert_allclose(probabilities, table.filter(like="p_"), atol=1e-4)
        np.testing.assert_allclose(weights, table.filter(like="weight_"), atol=1e-4)
        np.testing.assert_allclose(distance, table["distance"], rtol=1e-2)


def test_the_docs_example_runs_without_jax(clinic, bundle):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    first = pd.read_csv(clinic[0] / "predictions.csv").iloc[0]
    blocked = "import sys; sys.modules['jax'] = sys.modules['pdg_jax'] = None\n"
    script = [sys.executable, "-B", "-c", blocked + example, clinic[1].parent / first["path"]]
    printed = subprocess.run(script, cwd=bundle.parent, capture_output=True, text=True, check=True).stdout
    (answer,) = ast.literal_eval(printed)
    columns = ["prediction", "p_healthy", "p_ill"]
    assert {name: answer[name] for name in columns} == pytest.approx(first[columns].to_dict(), abs=1e-4)


def test_predict_needs_only_the_bundle(clinic, bundle, tmp_path):
    tables = [pdg_jax.predict(each, clinic[1], tmp_path / f"{each.name}.csv") for each in (clinic[0], bundle)]
    assert tables[0].read_text() == tables[1].read_text()


def test_it_holds_no_path_image_or_patient(clinic, bundle):
    content = b"".join(file.read_bytes() for file in bundle.rglob("*") if file.is_file())
    for private in (clinic[0].parent, ROOT, "site-packages", "patient-", "0000.png", "IHDR", "pytest-"):
        assert str(private).encode() not in content
    card = (bundle / "README.md").read_text()
    assert "not a medical device" in card
    assert f"{100 * clinic[2]['targets']['poster']['auc']:.1f}" in card


@pytest.mark.parametrize(
    ("keys", "step", "chose"),
    [
        ({}, 12, True),
        ({}, 0, False),
        ({"eval_every": 12}, 12, False),
        ({"select": "last"}, 12, False),
        ({"select": "last", "average": "swad"}, 12, True),
    ],
)
def test_the_card_says_whether_validation_chose_the_weights(clinic, keys, step, chose):
    run = Run(clinic[0])
    settings = dataclasses.replace(run.settings, train=dataclasses.replace(run.settings.train, **keys))
    record, results = replace(run.record, settings=settings), replace(run.results, selected_step=step)
    card = model_card(run_with(run.folder, record=record, results=results), True)
    assert ("and chose its step" in card) == chose
    assert "as 5% of source validation" in card


def test_the_card_has_the_notes_and_claims_no_more_than_the_run_checked(clinic, tmp_path):
    def card_of(results):
        (tmp_path / "results.json").write_text(json.dumps(results))
        return model_card(Run(tmp_path), True)

    shutil.copy(clinic[0] / "config.json", tmp_path)
    claim = "The targets had no part"
    results = clinic[2] | {"notes": ["Some images were left out."]}
    card = card_of(results)
    assert claim in card and "Some images were left out." in card
    assert claim not in card_of(results | {"leaks_kept": 3})
    older = card_of({key: each for key, each in results.items() if key != "leaks_kept"})
    assert claim not in older and "Some images" not in older and "has 1 note" in older
    unnamed = results["calibration"] | {"positive": None, "positive_classes": [], "threshold": None}
    assert "there is no threshold" in card_of(results | {"calibration": unnamed})


def test_the_card_says_when_one_patient_could_be_on_both_sides(clinic, tmp_path):
    pdg_jax.train(tiny_config("probe"), tmp_path)
    runs = (clinic[0], tmp_path, ROOT / "tests/stored/2/run")
    assert ["images of one patient could be" in model_card(Run(run), True) for run in runs] == [False, True, True]


def test_the_backbone_comes_back_from_timms_names(bundle):
    ours = read_tensors(bundle / "model.safetensors")
    assert all(
        np.array_equal(ours[f"backbone.{name}"], each)
        for name, each in Weights.load(str(bundle / "timm")).params.items()
    )


def test_a_folder_in_use_is_not_overwritten(clinic, bundle):
    with pytest.raises(pdg_jax.UserError, match="already exists"):
        pdg_jax.export(clinic[0], bundle)


def test_a_bundle_is_not_taken_for_a_run(bundle, tmp_path):
    for folder in (bundle, bundle.parent):
        with pytest.raises(pdg_jax.UserError, match=r"needs a run's folder.*is already a bundle"):
            pdg_jax.export(folder, tmp_path)


def test_an_operation_that_onnx_lacks_is_named():
    with pytest.raises(Untranslatable, match="cos"):
        to_onnx(lambda x: {"y": jax.lax.cos(x)}, "x", (2,), "float32")


def test_unpacking_an_array_is_translated():
    def difference(x):
        first, _, last = jax.numpy.unstack(x, axis=1)
        return {"y": last - first}

    rows = np.arange(24, dtype=np.float32).reshape(4, 3, 2) ** 2
    session = onnxruntime.InferenceSession(to_onnx(difference, "x", (3, 2), "float32").SerializeToString())
    np.testing.assert_array_equal(session.run(["y"], {"x": rows})[0], rows[:, 2] - rows[:, 0])


@pytest.mark.parametrize("name", ["model.safetensors", "calibration.safetensors"])
def test_one_changed_bit_in_a_bundle_is_noticed(clinic, bundle, tmp_path, name):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    content = (copy / name).read_bytes()
    (copy / name).write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(pdg_jax.UserError, match=f"{name} is damaged"):
        pdg_jax.predict(copy, clinic[1], tmp_path / "out.csv")


def test_a_bundle_of_a_users_method_gives_the_runs_answers_from_its_graph(clinic, bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    (copy / "bundle.json").write_text((bundle / "bundle.json").read_text().replace('"doprompt"', '"absent.py:Mine"'))
    found, expected = (
        pdg_jax.predict(each, clinic[1], tmp_path / f"{at}.csv") for at, each in enumerate([copy, bundle])
    )
    pd.testing.assert_frame_equal(pd.read_csv(found), pd.read_csv(expected), atol=1e-4, rtol=1e-2)


def test_a_graph_that_this_jax_cannot_read_names_the_version_that_can(bundle, tmp_path, monkeypatch):
    copy, about = shutil.copytree(bundle, tmp_path / "bundle"), (bundle / "bundle.json").read_text()
    assert json.loads(about)["jax_version"] == jax.__version__
    about = json.loads(about.replace('"doprompt"', '"absent.py:Mine"')) | {"jax_version": "9.1"}
    (copy / "bundle.json").write_text(json.dumps(about))
    monkeypatch.setattr(jax.export, "deserialize", mock.Mock(side_effect=ValueError("Failed to deserialize")))
    with pytest.raises(pdg_jax.UserError, match=r"install jax==9\.1\. .* is intact.* model\.onnx does not depend"):
        pdg_jax.load_model(copy)


def test_onnx_does_not_depend_on_which_unused_constants_a_trace_lists(monkeypatch):
    trace = jax.make_jaxpr

    def with_spare_constant_once(function, **options):
        monkeypatch.setattr(jax, "make_jaxpr", trace)
        spare = trace(lambda: jnp.asarray(np.ones(5, np.float32)) + 1)()

        def traced(*arguments):
            closed, shapes = trace(function, **options)(*arguments)
            jaxpr = closed.jaxpr.replace(constvars=[*spare.jaxpr.constvars, *closed.jaxpr.constvars])
            return types.SimpleNamespace(jaxpr=jaxpr, eqns=closed.eqns, consts=[*spare.consts, *closed.consts]), shapes

        return traced

    monkeypatch.setattr(jax, "make_jaxpr", with_spare_constant_once)
    model = to_onnx(lambda x: {"y": x * np.arange(3, dtype=np.float32)}, "x", (3,), "float32")
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], {"x": np.ones((1, 3), np.float32)})
    np.testing.assert_array_equal(found[0], [[0, 1, 2]])
