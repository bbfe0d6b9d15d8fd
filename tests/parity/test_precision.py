"""The accelerator's arithmetic, run on the CPU, is about as near to float32 as PyTorch's autocast is."""

import functools

import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from pdg_jax.config import RuntimeConfig
from pdg_jax.devices.hardware import accelerator_kernels
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.kernels import FULL_PRECISION
from pdg_jax.pretrained.weights import Weights

NAME, IMAGES = "facebook/dinov2-small", 8
DIRECTIONS = np.random.default_rng(0).normal(size=(IMAGES, 384)).astype(np.float32)


@functools.cache
def photos(size):
    """Standardised crops of the two photographs that come with scikit-learn."""
    rng, whole = np.random.default_rng(0), [Image.fromarray(each) for each in load_sample_images().images]
    corners = rng.integers((340, 127), size=(IMAGES, 2))
    crops = [whole[at % 2].crop((*corner, *corner + 300)).resize((size, size)) for at, corner in enumerate(corners)]
    return Weights.load(NAME).architecture.from_bytes(np.stack(crops))


@functools.cache
def ours(size, kernels):
    weights = Weights.load(NAME).resized(size)
    bind = backbone_binder(weights.architecture, kernels)

    def projected(params, images):
        features = bind(params)(images)
        return (features * DIRECTIONS).sum(), features

    # XLA may skip a rounding to bfloat16 between two operations. Forbidding that gives the worst case.
    exact = {"xla_allow_excess_precision": False}
    gradients, features = jax.jit(jax.grad(projected, has_aux=True), compiler_options=exact)(
        weights.params, photos(size)
    )
    return np.asarray(features), np.concatenate([np.ravel(each) for each in gradients.values()])


@functools.cache
def pytorch(size, autocast):
    model = transformers.AutoModel.from_pretrained(NAME).eval()
    # So that on both sides the gradient is that of the resized position embeddings.
    positions = torch.from_numpy(Weights.load(NAME).resized(size).params["positions"])
    model.embeddings.position_embeddings = torch.nn.Parameter(positions[None])
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        features = model(torch.from_numpy(photos(size)).permute(0, 3, 1, 2)).last_hidden_state[:, 0].float()
    (features * torch.from_numpy(DIRECTIONS)).sum().backward()
    gradients = [each.grad.ravel() for each in model.parameters() if each.grad is not None]
    return features.detach().numpy(), torch.cat(gradients).numpy()


def errors(rounded, exact):
    """Of the features and of the gradient: the norm of the difference over the norm."""
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(rounded, exact, strict=True)])


@pytest.mark.parametrize("size", [112, 224])
def test_bfloat16_is_within_one_and_a_half_times_autocasts_error(size):
    found = errors(ours(size, accelerator_kernels(RuntimeConfig(), "xla")), ours(size, FULL_PRECISION))
    theirs = errors(pytorch(size, autocast=True), pytorch(size, autocast=False))
    print(f"Features and gradient at {size} pixels: ours {found.round(4)}, autocast {theirs.round(4)}")
    assert (found <= 1.5 * theirs).all()
