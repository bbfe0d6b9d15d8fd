"""Each form of backbone beside values recorded from timm. `make parity` checks that timm still gives them."""

import dataclasses
import json

import jax
import numpy as np
import onnxruntime
import pytest

import pdg_jax
from pdg_jax.deploy.onnx_graph import to_onnx
from pdg_jax.models.architecture import architecture_from_json
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.kernels import Kernels
from pdg_jax.pretrained.weights import Weights
from tests.families import FAMILIES, FEATURES, IMAGE, sample_of, weights_of_family, write_timm_folder
from tests.support import ROOT, TINY

ACCELERATOR = Kernels(attention="xla", absorb_affines=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_features_are_timms_in_an_accelerators_arithmetic_and_in_onnx(family, tmp_path):
    weights = Weights.load(str(pdg_jax.convert(write_timm_folder(family, tmp_path), tmp_path / "converted"))).resized(
        12
    )
    assert (weights.architecture, weights.fingerprint) == (FAMILIES[family], weights_of_family(family).fingerprint)

    features = jax.jit(lambda params: backbone_binder(weights.architecture, ACCELERATOR)(params)(IMAGE))(weights.params)
    assert features.shape == (1, weights.architecture.feature_width)
    np.testing.assert_allclose(sample_of(features[0]), FEATURES[family], atol=2e-5)

    backbone = backbone_binder(weights.architecture)(weights.params)
    graph = to_onnx(lambda images: {"features": backbone(images)}, "images", IMAGE.shape[1:], "float32")
    (served,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(["features"], {"images": IMAGE})
    np.testing.assert_allclose(sample_of(served[0]), FEATURES[family], atol=2e-5)


@pytest.mark.parametrize("family", ["dinov3", "eva02", "siglip"])
def test_a_prompt_acts_as_registers_do_neither_rotated_nor_pooled(family):
    """Attention does not see the tokens' order. With the prompt the length is odd, so padding follows it."""
    weights = weights_of_family(family)
    model, params = weights.architecture, weights.params
    prompt = np.random.default_rng(0).normal(size=(3 - model.tokens % 2, model.width)).astype(np.float32)
    registers = np.concatenate([params.get("registers", prompt[:0]), prompt])
    twin = backbone_binder(dataclasses.replace(model, registers=len(registers)))(params | {"registers": registers})
    vit = backbone_binder(model, ACCELERATOR)(params)
    prompted, expected = jax.jit(lambda image: (vit.encode(vit.embed(image), prompt), twin(image)))(IMAGE)
    np.testing.assert_allclose(prompted, expected, atol=2e-5)
    assert np.abs(sample_of(prompted[0]) - np.array(FEATURES[family])).max() > 1e-3


def test_an_architecture_survives_json_and_omits_optional_fields_at_their_defaults():
    for architecture in FAMILIES.values():
        assert architecture_from_json(json.loads(json.dumps(architecture.to_json()))) == architecture
    first = json.loads(next((ROOT / "tests/stored/1").rglob("backbone.json")).read_text())["architecture"]
    assert json.loads(json.dumps(architecture_from_json(first).to_json())) == first
    assert TINY.to_json().keys() == first.keys()
