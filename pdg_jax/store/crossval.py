"""A cross-validation's folder: `crossval.json`, a run for each fold, and the ensemble."""

from dataclasses import dataclass
from pathlib import Path

from pdg_jax.files.arguments import CROSSVAL, ENSEMBLE
from pdg_jax.files.storage import read_versioned, require_keys, write_json
from pdg_jax.store.run import Run

KIND, VERSION = "cross-validation", 1


@dataclass(frozen=True)
class CrossValidation:
    folder: Path

    @property
    def begun(self) -> bool:
        return (self.folder / CROSSVAL).exists()

    def begin(self, folds: int) -> None:
        write_json(self.folder / CROSSVAL, {"format": KIND, "format_version": VERSION, "folds": folds})

    @property
    def folds(self) -> list[Run]:
        content = read_versioned(self.folder / CROSSVAL, KIND, VERSION)
        require_keys(content, {"folds": int}, self.folder / CROSSVAL, "Restore it from a copy.")
        return [Run(self.folder / f"fold{index}") for index in range(content["folds"])]

    @property
    def ensemble(self) -> Run:
        return Run(self.folder / ENSEMBLE)
