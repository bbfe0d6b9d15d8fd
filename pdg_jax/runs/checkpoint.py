"""Orbax checkpoints. Each holds the train state, the selected model and the loop's progress, all or nothing.

Orbax does not notice changed bytes inside an array, so the progress holds a digest of each of the others.
"""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from pdg_jax.errors import UserError, brief, require
from pdg_jax.files.storage import digest_of, fingerprint
from pdg_jax.files.threads import threaded

Arrays = dict[str, np.ndarray]


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns twice that a folder which we open for reading is opened for reading."""
    return not re.match(r"CheckpointManagerOptions\.read_only=True|Given directory is read only", record.getMessage())


logging.getLogger("absl").addFilter(_is_news)


class Checkpoints:
    """Keeps the latest. The one before it is deleted only once the latest is whole."""

    def __init__(self, run: Path, writing: bool = False) -> None:
        self.folder = run.absolute() / "checkpoints"
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1 if writing else None, create=writing, read_only=not writing, cleanup_tmp_directories=writing
        )
        try:
            self._manager = ocp.CheckpointManager(self.folder, options=options)
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{self.folder} is damaged or was copied in part: {brief(error)}") from error

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Any, progress: dict[str, Any], **arrays: Arrays) -> None:
        """Returns once the arrays are on the host; they are written in the background."""
        items = {name: ocp.args.StandardSave(each) for name, each in ({"state": _flat(state)} | arrays).items() if each}
        digests = {name: _digest(each) for name, each in arrays.items()}
        digests |= {"state": _checksum(_flat(state)), "progress": fingerprint(json.loads(json.dumps(progress)))}
        progress = progress | {"digests": digests}
        with self._saving():
            self._manager.save(step, args=ocp.args.Composite(progress=ocp.args.JsonSave(progress), **items), force=True)

    def check(self) -> None:
        """Raises if a background save has failed."""
        with self._saving():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._saving():
            self._manager.close()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"Could not save a checkpoint in {self.folder}: {brief(error)}\n"
                "Is the disk full? The last whole checkpoint is kept, and the same command resumes from it."
            ) from error

    def state(self, abstract: Any) -> Any:
        """On the devices that `abstract` names, whichever devices saved it."""
        flat = _flat(abstract)
        if any(name.startswith("variables.") for name in flat) and "digests" not in self._stored_progress():
            return jax.tree.unflatten(jax.tree.structure(abstract), self._first_state_with_variables(flat))
        restored = self._restore("state", ocp.args.StandardRestore(flat))
        self._verify("state", _checksum(restored))
        return jax.tree.unflatten(jax.tree.structure(abstract), [restored[name] for name in flat])

    def _first_state_with_variables(self, flat: dict[str, Any]) -> list[jax.Array]:
        """Version 1 kept Flax's other variables among the parameters, with moments that are now left behind."""
        stored = jax.device_get(self.arrays("state"))

        def held(name: str) -> np.ndarray:
            """A variable that was frozen had no average either."""
            return stored[name if name in stored else re.sub(r"^(variables|average)\.", "params.", name)]

        return [
            jax.make_array_from_callback(leaf.shape, leaf.sharding, held(name).__getitem__)
            for name, leaf in flat.items()
        ]

    def _stored_progress(self) -> Any:
        return self._restore("progress", ocp.args.JsonRestore())

    def progress(self) -> dict[str, Any]:
        progress = self._stored_progress()
        if not isinstance(progress, dict) or "selected_step" not in progress:
            raise self._damaged("its progress lacks the selected step")
        progress.pop("digests", None)
        self._verify("progress", fingerprint(progress))
        return progress

    def arrays(self, name: str) -> Arrays:
        """`selected`, or another of the items that `save` was given by name."""
        arrays = self._restore(name, ocp.args.StandardRestore())
        self._verify(name, _checksum(arrays) if name == "state" else _digest(arrays))
        return arrays

    def _verify(self, name: str, found: str) -> None:
        """The first checkpoints have no digests."""
        progress = self._stored_progress()
        if isinstance(progress, dict) and progress.get("digests", {}).get(name, found) != found:
            raise self._damaged(f"its part {name!r} differs from what was saved")

    def _restore(self, name: str, arguments: Any) -> Any:
        require(self.latest is not None, f"{self.folder} has no checkpoint yet.")
        try:
            with _without_late_tracebacks():
                return self._manager.restore(self.latest, args=ocp.args.Composite(**{name: arguments}))[name]
        except Exception as error:
            raise self._damaged(brief(error)) from error

    def _damaged(self, cause: str) -> UserError:
        return UserError(
            f"{self.folder}/{self.latest} is damaged or was copied in part: {cause}\n"
            "Copy it again from a whole copy of the run, or train again in another --workdir."
        )


@contextlib.contextmanager
def _without_late_tracebacks() -> Iterator[None]:
    """When one array fails, Orbax closes its event loop, and TensorStore prints a traceback for each read that ends
    later. So after a failure the hook that drops those stays in place."""
    before = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if not (unraisable.exc_type is RuntimeError and str(unraisable.exc_value) == "Event loop is closed"):
            before(unraisable)

    sys.unraisablehook = hook
    yield
    sys.unraisablehook = before


def _digest(arrays: Arrays) -> str:
    return fingerprint(list(threaded(lambda name: digest_of({name: arrays[name]}), sorted(arrays))))


def _checksum(arrays: dict[str, Any]) -> str:
    """Summed on the devices, so that the train state is not fetched twice. Sharding does not change it."""
    return fingerprint({name: int(_sum_of_bits(each)) for name, each in arrays.items()})


@jax.jit
def _sum_of_bits(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return jnp.sum(jnp.atleast_1d(array).view(f"uint{min(8 * array.dtype.itemsize, 32)}"), dtype=jnp.uint32)


def _flat(state: Any) -> dict[str, Any]:
    """Under dotted names, so that a checkpoint depends on no class of ours or of a library."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
