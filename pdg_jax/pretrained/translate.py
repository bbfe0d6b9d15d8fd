"""Foreign tensors to our parameters and back, through one table of names and shapes."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdg_jax.errors import UserError, bullets, listing, require
from pdg_jax.models.architecture import Architecture
from pdg_jax.pretrained.naming import NAMINGS, TIMM, UNUSED, Naming

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Entry:
    """One foreign tensor. Several of ours are its equal parts along the first axis."""

    ours: tuple[str, ...]
    shape: tuple[int, ...]
    # Token tables come with any number of leading axes of length 1.
    tokens: bool = False


def table(naming: Naming, model: Architecture, registers: str) -> dict[str, Entry]:
    width, entries = model.width, {}

    def dense(theirs: str, ours: tuple[str, ...], outputs: int, *inputs: int, bias: bool = True) -> None:
        entries[theirs.format("weight")] = Entry(
            tuple(f"{each}.kernel" for each in ours), (len(ours) * outputs, *inputs)
        )
        if bias:
            entries[theirs.format("bias")] = Entry(tuple(f"{each}.bias" for each in ours), (len(ours) * outputs,))

    def norm(theirs: str, ours: str) -> None:
        entries[theirs.format("weight")] = Entry((f"{ours}.scale",), (width,))
        entries[theirs.format("bias")] = Entry((f"{ours}.bias",), (width,))

    dense(naming.patches, ("patches",), width, 3, model.patch_size, model.patch_size, bias=model.patch_bias)
    entries[naming.class_token] = Entry(("class_token",), (1, width), tokens=True)
    entries[naming.positions] = Entry(("positions",), (model.placed_tokens + model.grid**2, width), tokens=True)
    if model.registers:
        entries[registers] = Entry(("registers",), (model.registers, width), tokens=True)
    if model.pre_norm:
        norm(naming.pre_norm, "pre_norm")
    for index in range(model.depth):
        theirs, ours = naming.block.format(index), f"blocks.{index}."
        projections = [ours + part for part in ("query", "key", "value")]
        stacks = [tuple(projections)] if len(naming.qkv) == 1 else [(each,) for each in projections]
        for name, stack in zip(naming.qkv, stacks, strict=True):
            dense(theirs + name, stack, width, width, bias=model.qkv_bias)
        norm(theirs + naming.norm1, ours + "norm1")
        norm(theirs + naming.norm2, ours + "norm2")
        dense(theirs + naming.out, (ours + "out",), width, width)
        dense(theirs + naming.up, (ours + "up",), model.mlp_width, width)
        dense(theirs + naming.down, (ours + "down",), width, model.mlp_width)
        for number, name in enumerate(naming.scales if model.layer_scale else (), 1):
            entries[theirs + name] = Entry((f"{ours}scale{number}",), (width,))
    norm(naming.norm, "norm")
    return entries


@dataclass(frozen=True)
class Foreign:
    """A library's tensors whose naming has been recognised."""

    tensors: Tensors
    naming: Naming
    prefix: str

    @classmethod
    def recognise(cls, tensors: Tensors) -> "Foreign":
        """The naming, and the prefix, that explain most of the first block."""
        votes: dict[tuple[Naming, str], int] = {}
        for naming in NAMINGS:
            for part in (naming.norm1, naming.norm2, *naming.qkv, naming.out, naming.up, naming.down):
                ending = naming.block.format(0) + part.format("weight")
                for prefix in (name.removesuffix(ending) for name in tensors if name.endswith(ending)):
                    # CLIP's text tower has the same blocks, and no patches.
                    has_patches = prefix + naming.patches.format("weight") in tensors
                    votes[naming, prefix] = votes.get((naming, prefix), 0) + 1 + has_patches
        require(
            votes,
            "These are not the weights of a ViT from timm, torchvision, OpenCLIP or Hugging Face. "
            f"Their tensors: {listing(tensors, 5)}",
        )
        return cls(tensors, *max(votes, key=lambda candidate: votes[candidate]))

    def has(self, name: str) -> bool:
        return bool(name) and self.prefix + name in self.tensors

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        require(self.has(name), f"The weights lack a tensor: {self.prefix + name}")
        shape = self.tensors[self.prefix + name].shape
        require(len(shape) >= rank and all(shape), f"The tensor {self.prefix + name} has the wrong shape, {shape}.")
        return shape

    @property
    def register_name(self) -> str:
        return next(filter(self.has, self.naming.registers), "")

    def structure(self) -> dict[str, Any]:
        """The fields of an `Architecture` that show in the tensors. Where blocks disagree, most of them decide."""
        naming = self.naming
        pattern = re.escape(self.prefix + naming.block).replace(r"\{\}", r"(\d{1,3})")
        depth = 1 + max(int(found[1]) for name in self.tensors if (found := re.match(pattern, name)))
        blocks = [naming.block.format(index) for index in range(depth)]
        shapes = [self.shape(block + naming.up.format("weight"), 2) for block in blocks]
        mlp_width, width = max(shapes, key=shapes.count)[:2]
        registers = self.shape(self.register_name, 2)[-2] if self.register_name else 0
        patch_size = self.shape(naming.patches.format("weight"), 4)[-1]
        positions = self.shape(naming.positions, 2)[-2]
        for placed in (1, 0, 1 + registers):
            if positions > placed and math.isqrt(positions - placed) ** 2 == positions - placed:
                break
        else:
            raise UserError(f"The {positions} rows of {self.prefix + naming.positions} do not make a square grid.")
        return {
            "width": width,
            "depth": depth,
            "mlp_width": mlp_width,
            "patch_size": patch_size,
            "image_size": patch_size * math.isqrt(positions - placed),
            "registers": registers,
            "placed_tokens": placed,
            "layer_scale": any(self.has(block + name) for block in blocks for name in naming.scales),
            "pre_norm": any(self.has(naming.pre_norm.format(part)) for part in ("weight", "bias")),
            # Only CLIP, with its pre-norm, goes without this bias. Elsewhere its absence is a fault.
            "patch_bias": self.has(naming.patches.format("bias")) or not self.has(naming.pre_norm.format("weight")),
            "qkv_bias": any(self.has(block + naming.qkv[0].format("bias")) for block in blocks),
        }

    def parameters(self, model: Architecture) -> Tensors:
        """Ours, in float32. Any tensor that is missing, unknown, misshapen or not finite is refused by name."""
        entries = {self.prefix + name: each for name, each in table(self.naming, model, self.register_name).items()}
        faults = [
            f"{name} is unknown" for name in self.tensors if name not in entries and not re.fullmatch(UNUSED, name)
        ]
        params = {}
        for name, entry in entries.items():
            if name not in self.tensors:
                faults.append(f"{name} is missing")
                continue
            tensor = np.asarray(self.tensors[name], np.float32)
            if _trimmed(tensor.shape, entry.tokens) != _trimmed(entry.shape, entry.tokens):
                faults.append(f"{name} has shape {tensor.shape}, not {entry.shape}")
            elif not np.isfinite(tensor).all():
                faults.append(f"{name} has values that are not finite")
            else:
                for ours, part in zip(entry.ours, np.split(tensor.reshape(entry.shape), len(entry.ours)), strict=True):
                    # A kernel becomes (inputs, outputs), with a patch's inputs ordered row, column, channel.
                    kernel = ours.endswith(".kernel")
                    params[ours] = np.ascontiguousarray(
                        np.moveaxis(part, 1, -1).reshape(len(part), -1).T if kernel else part
                    )
        require(not faults, f"These weights do not fit the ViT of {self.naming.library}:{bullets(faults)}")
        return params


def _trimmed(shape: tuple[int, ...], tokens: bool) -> tuple[int, ...]:
    return _trimmed(shape[1:], True) if tokens and shape[:1] == (1,) else shape


def to_timm(params: Tensors, model: Architecture) -> Tensors:
    """The inverse of `Foreign.parameters`. In timm either all leading tokens have positions, or none does."""
    tensors = {}
    for name, entry in table(TIMM, model, "reg_token").items():
        tensor = np.concatenate([params[ours].T if ours.endswith(".kernel") else params[ours] for ours in entry.ours])
        if len(entry.shape) == 4:
            tensor = np.moveaxis(tensor.reshape(model.width, model.patch_size, model.patch_size, 3), -1, 1)
        tensors[name] = np.ascontiguousarray(tensor[None] if entry.tokens else tensor)
    if model.registers and model.placed_tokens == 1:
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        tensors["pos_embed"] = tensors["pos_embed"][:, 1:]
    return tensors
