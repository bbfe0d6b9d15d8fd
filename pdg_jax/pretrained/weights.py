"""A backbone's weights in our names: loading them from anywhere, resizing them, and storing them."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdg_jax.config import ModelConfig
from pdg_jax.errors import UserError, brief, require
from pdg_jax.files.storage import digest_of, read_tensors, read_versioned, require_keys, write_json, write_tensors
from pdg_jax.models.architecture import AnyArchitecture, Architecture, architecture_from_json
from pdg_jax.pretrained import resnets
from pdg_jax.pretrained.describe import describe, question_on
from pdg_jax.pretrained.entries import Tensors, check_supported
from pdg_jax.pretrained.sources import read_source
from pdg_jax.pretrained.translate import Foreign

KIND, VERSION = "folder of converted weights", 2
DESCRIPTION, TENSORS = "backbone.json", "backbone.safetensors"


@dataclass(frozen=True)
class Weights:
    architecture: AnyArchitecture
    params: Tensors
    # If part of the architecture is a guess: the error message for a new run or a conversion.
    question: str = ""

    @classmethod
    def load(cls, source: str, **given: Any) -> "Weights":
        """From a folder that `save` wrote, or any source that `convert` takes. `given` are architecture fields."""
        folder = Path(source).expanduser()
        given = {name: value for name, value in given.items() if value is not None}
        if (folder / DESCRIPTION).exists():
            stored = read_versioned(folder / DESCRIPTION, KIND, VERSION)
            require_keys(stored, {"architecture": dict, "fingerprint": str}, folder / DESCRIPTION, "Convert it again.")
            weights = cls(_stored_architecture(stored["architecture"], given, folder), read_tensors(folder / TENSORS))
            require(weights.fingerprint == stored["fingerprint"], f"{folder / TENSORS} has changed. Convert it again.")
            return weights
        found = read_source(source)
        check_supported(found.tensors)
        if resnet := resnets.recognise(found.tensors):
            return cls(*resnets.read(found, *resnet, given))
        foreign = Foreign.recognise(found.tensors)
        architecture, guessed = describe(foreign, found, given)
        question = question_on(source, architecture, guessed, given) if guessed else ""
        return cls(architecture, foreign.parameters(architecture), question)

    def save(self, folder: Path) -> None:
        write_tensors(folder / TENSORS, self.params)
        content = {"architecture": self.architecture.to_json(), "fingerprint": self.fingerprint}
        write_json(folder / DESCRIPTION, {"format": KIND, "format_version": VERSION, **content})

    @property
    def fingerprint(self) -> str:
        return digest_of(self.params)

    def resized(self, image_size: int) -> "Weights":
        """For another image size, with position embeddings resized as their own library does it."""
        old, new = self.architecture, dataclasses.replace(self.architecture, image_size=image_size)
        if new == old:
            return self
        if not (isinstance(old, Architecture) and old.learned_positions):
            return Weights(new, self.params)
        leading, grid = np.split(self.params["positions"], [old.placed_tokens])
        if old.resize_positions == "bilinear":
            matrix = _bilinear(old.grid, new.grid)
        else:
            matrix = _bicubic(old.grid, new.grid, old.antialias_positions)
        grid = np.einsum("ai,bj,ijc->abc", matrix, matrix, grid.reshape(old.grid, old.grid, -1), optimize=True)
        positions = np.concatenate([leading, grid.reshape(new.grid**2, -1)], dtype=np.float32)
        return Weights(new, self.params | {"positions": positions})


def _stored_architecture(stored: dict[str, Any], given: dict[str, Any], folder: Path) -> AnyArchitecture:
    if stored.get("family") == "resnet":
        resnets.check_given(given)
    if stored.get("pooling") == "attention" and "pooling" in given:
        raise UserError(f"{folder} holds attention pooling. For another --pooling, convert the original weights.")
    if (stored.get("pooling"), given.get("pooling")) == ("mean_then_norm", "mean"):
        # These weights already take the mean, and their norm was trained to follow it.
        given = given | {"pooling": stored["pooling"]}
    try:
        return architecture_from_json(stored | given)
    except (KeyError, TypeError) as error:
        cause = f"{folder / DESCRIPTION} was edited, or needs a newer pdg_jax ({brief(error)})"
        raise UserError(f"{cause}. Convert it again.") from error


def load_backbone(config: ModelConfig, may_guess: bool = False) -> Weights:
    """Pretrained weights at their own image size. From scratch they have no parameters yet."""
    if not config.pretrained:
        return Weights(Architecture.named(config.size, config.image_size, config.patch_size), {})
    weights = Weights.load(config.pretrained)
    require(may_guess or not weights.question, weights.question)
    return weights


def _bilinear(old: int, new: int) -> np.ndarray:
    """PyTorch's antialiased resize, as a (new, old) matrix."""
    distances = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new)
    weights = np.maximum(1 - distances / max(old / new, 1), 0)
    return weights / weights.sum(1, keepdims=True)


def _bicubic(old: int, new: int, antialias: bool) -> np.ndarray:
    """PyTorch's resize as a (new, old) matrix. Its two modes differ in the cubic and the borders; JAX's is neither."""
    a, stretch = (-0.5, max(old / new, 1)) if antialias else (-0.75, 1)
    taps = np.arange(old) if antialias else np.arange(-2, old + 2)
    x = np.abs(taps + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / stretch
    weights = np.select([x < 1, x < 2], [((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)])
    return weights / weights.sum(1, keepdims=True) @ np.eye(old)[taps.clip(0, old - 1)]
