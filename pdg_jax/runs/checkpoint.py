"""Orbax checkpoints. Each holds the train state, the selected model and the loop's progress, all or nothing."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from pdg_jax.errors import UserError, brief, require

Arrays = dict[str, np.ndarray]


class Checkpoints:
    """Keeps the latest. The one before it is deleted only once the latest is whole."""

    def __init__(self, run: Path, writing: bool = False) -> None:
        self.folder = run.absolute() / "checkpoints"
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1 if writing else None, create=writing, read_only=not writing, cleanup_tmp_directories=writing
        )
        self._manager = ocp.CheckpointManager(self.folder, options=options)

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Any, progress: dict[str, Any], **arrays: Arrays) -> None:
        """Returns once the arrays are on the host; they are written in the background."""
        items = {name: ocp.args.StandardSave(each) for name, each in ({"state": _flat(state)} | arrays).items() if each}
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
        restored = self._restore("state", ocp.args.StandardRestore(flat))
        return jax.tree.unflatten(jax.tree.structure(abstract), [restored[name] for name in flat])

    def progress(self) -> dict[str, Any]:
        return self._restore("progress", ocp.args.JsonRestore())

    def arrays(self, name: str) -> Arrays:
        return self._restore(name, ocp.args.StandardRestore())

    def _restore(self, name: str, arguments: Any) -> Any:
        require(self.latest is not None, f"{self.folder} has no checkpoint yet.")
        try:
            return self._manager.restore(self.latest, args=ocp.args.Composite(**{name: arguments}))[name]
        except Exception as error:
            raise UserError(f"{self.folder}/{self.latest} is damaged or was copied in part: {brief(error)}") from error


def _flat(state: Any) -> dict[str, Any]:
    """Under dotted names, so that a checkpoint depends on no class of ours or of a library."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
