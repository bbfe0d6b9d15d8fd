"""Training, discovery and export on backbones other than the plain ViT."""

import json
import shutil

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import pdg_jax
from pdg_jax.deploy import graphs
from pdg_jax.devices.mesh import Layout
from pdg_jax.discovery.features import Embedder
from pdg_jax.files.storage import read_tensors
from pdg_jax.inference.stored_graph import stored_graph
from pdg_jax.models.kernels import FULL_PRECISION
from pdg_jax.pretrained.weights import Weights
from pdg_jax.store.bundle import Bundle
from tests.families import FAMILIES, weights_of_family
from tests.support import record_of, tiny_config, tiny_keys

pytestmark = pytest.mark.usefixtures("quick_runs")
PIXELS = np.random.default_rng(0).integers(256, size=(3, 12, 12, 3), dtype=np.uint8)


def saved(family, folder):
    weights_of_family(family).save(folder / family)
    return folder / family


def test_the_recipe_trains_all_of_a_resnet_but_its_statistics(tmp_path):
    keys = tiny_keys({"model.pretrained": saved("resnet", tmp_path), "train.steps": 4, "train.miro": 0.1})
    pdg_jax.train(pdg_jax.load_config("custom:mmld", keys | {"method.discriminator_width": 8}), tmp_path / "run")
    assert record_of(tmp_path / "run")["model"]["tune"] == "all"

    bundle = pdg_jax.export(tmp_path / "run", tmp_path / "bundle")
    before, after = weights_of_family("resnet").params, Weights.load(str(bundle / "timm")).params
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.endswith((".mean", ".variance"))}
    assert "A ResNeXt-17 with 32 features" in (bundle / "README.md").read_text()

    model = pdg_jax.load_model(bundle)
    (served,) = onnxruntime.InferenceSession(bundle / "model.onnx").run(["probabilities"], {"images": PIXELS})
    np.testing.assert_allclose(served, model.predict(PIXELS), atol=1e-4)


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("doprompt", {}, "doprompt adds prompts .* is a ResNet"),
        ("pldg", {}, "pldg adds prompts .* is a ResNet"),
        ("erm", {"model.tune": "lora"}, r"model\.tune=lora .* is a ResNet"),
        ("erm", {"model.tune": "attention"}, r"model\.tune=attention .* is a ResNet"),
    ],
)
def test_what_needs_tokens_refuses_a_resnet_by_name(method, keys, message, tmp_path):
    config = tiny_config(method, keys | {"model.pretrained": saved("resnet", tmp_path)})
    with pytest.raises(pdg_jax.UserError, match=message):
        pdg_jax.train(config, tmp_path / "run")
    assert not (tmp_path / "run" / "config.json").exists()


def test_create_model_refuses_prompts_on_a_resnet(tmp_path):
    with pytest.raises(pdg_jax.UserError, match=r"EPVT adds prompts .* ResNet"):
        pdg_jax.create_model("epvt", saved("resnet", tmp_path), classes=2, domains=2, image_size=12)


def test_prompts_and_lora_on_features_wider_than_the_tokens_and_a_model_too_large_for_one_file(tmp_path, monkeypatch):
    keys = {"model.pretrained": saved("virchow", tmp_path), "model.tune": "lora", "method.entry_block": 1}
    pdg_jax.train(tiny_config("fastprompt", keys | {"train.steps": 4, "train.select": "last"}), tmp_path / "run")
    model = pdg_jax.load_model(tmp_path / "run")
    assert model.params["prompts.tokens"].shape[-1] == 16
    assert model.features(PIXELS).shape == (3, 32)
    before = weights_of_family("virchow").params
    changed = {name for name in before if not np.array_equal(before[name], model.params[f"backbone.{name}"])}
    assert changed == {f"blocks.{index}.{name}.kernel" for index in (0, 1) for name in ("query", "key", "value", "out")}

    monkeypatch.setattr(graphs, "MOST_BYTES", 1000)
    bundle = shutil.move(pdg_jax.export(tmp_path / "run", tmp_path / "bundle"), tmp_path / "moved")
    expected, description = model.predict(PIXELS), json.loads((bundle / "bundle.json").read_text())
    assert "model.onnx.data" in description["sha256"]
    assert "model.onnx.data" in (bundle / "README.md").read_text()
    onnx.checker.check_model(bundle / "model.onnx", full_check=True)
    (served,) = onnxruntime.InferenceSession(bundle / "model.onnx").run(["probabilities"], {"images": PIXELS})
    np.testing.assert_allclose(served, expected, atol=1e-4)

    kernel, weights = model.params["backbone.patches.kernel"].tobytes(), read_tensors(bundle / "model.safetensors")
    assert all(kernel not in (bundle / name).read_bytes() for name in ("model.onnx", "model.stablehlo"))
    logits = stored_graph(Bundle(bundle), 1.0)(weights, PIXELS).logits
    np.testing.assert_allclose(jax.nn.softmax(logits / model.calibration.temperature), expected, atol=1e-4)


def test_without_a_class_token_discovery_reads_the_mean_patch():
    embedder = Embedder(
        FAMILIES["siglip"], FULL_PRECISION, Layout.create(), [(1, "class_token"), (1, "patch_statistics")]
    )
    summary, statistics = embedder.forward.function(weights_of_family("siglip").params, PIXELS)
    np.testing.assert_allclose(summary, statistics[:, :16], atol=1e-6)
