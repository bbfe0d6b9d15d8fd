"""The ViT beside values recorded from timm. `make parity` checks that timm still gives them."""

import jax
import numpy as np
import pytest

from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.kernels import Kernels
from pdg_jax.pretrained.weights import Weights
from tests.timm_values import FAMILIES, FEATURES, IMAGE, write_timm_folder


@pytest.mark.parametrize(
    "kernels", [Kernels(), Kernels(attention="xla", absorb_affines=True)], ids=["cpu", "accelerator"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_features_are_timms(family, kernels, tmp_path):
    weights = Weights.load(str(write_timm_folder(family, tmp_path)))
    features = jax.jit(lambda params: backbone_binder(weights.architecture, kernels)(params)(IMAGE))(weights.params)
    np.testing.assert_allclose(features[0], FEATURES[family], atol=2e-5)
