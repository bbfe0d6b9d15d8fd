"""A Flax module's arrays as flat dictionaries, and modules rebuilt from such dictionaries.

Their names are dotted paths, such as "backbone.blocks.0.query.kernel". Stored files use the same names, so they do not
depend on Flax's classes.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

Params = dict[str, Any]


def arrays_of(module: nnx.Module, kind: nnx.filterlib.Filter) -> Params:
    """A module may hold a plain array as well as a Variable."""
    return {
        _dotted(path): leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
        for path, leaf in nnx.to_flat_state(nnx.state(module, kind))
    }


def parameters(module: nnx.Module) -> Params:
    """The arrays that gradients train."""
    return arrays_of(module, nnx.Param)


def variables(module: nnx.Module) -> Params:
    """The other arrays, such as BatchNorm's statistics, except for random streams: see `Binder`."""
    return arrays_of(module, nnx.Not((nnx.Param, nnx.RngState)))


class Binder:
    """Makes copies of `module` that hold other arrays. `module` may have only shapes, as `nnx.eval_shape` gives it."""

    def __init__(self, module: nnx.Module) -> None:
        self.graph, state = nnx.split(module)
        self.entries = list(nnx.to_flat_state(state))
        self.shapes = parameters(module) | variables(module)

    def __call__(self, arrays: Mapping[str, Any], key: Array | None = None) -> Any:
        """A copy with these parameters and variables; others in `arrays` are ignored.

        Its random streams, such as Dropout's, start from `key`, so checkpoints need not store them.
        """
        flat = [
            (path, _restarted(variable, index, key) if isinstance(variable, nnx.RngState) else arrays[_dotted(path)])
            for index, (path, variable) in enumerate(self.entries)
        ]
        return nnx.merge(self.graph, nnx.from_flat_state(flat))


def within(prefix: str, arrays: Params) -> Params:
    """The arrays of the attribute `prefix`, under the names that they have inside it."""
    return {name.removeprefix(f"{prefix}."): each for name, each in arrays.items() if name.startswith(f"{prefix}.")}


def _restarted(stream: nnx.RngState, index: int, key: Array | None) -> Array:
    if key is None:
        # As a constant, so that an exported graph has no random operation for a Dropout that is switched off.
        with jax.ensure_compile_time_eval():
            return _restarted(stream, index, jax.random.key(0))
    old = stream.get_value()
    if isinstance(stream, nnx.RngKey):
        return jax.random.split(jax.random.fold_in(key, index), old.shape)
    return jnp.zeros(old.shape, old.dtype)


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
