"""Opening a folder that may hold a run or a bundle."""

from pathlib import Path

from pdg_jax.files.paths import json_with
from pdg_jax.store.bundle import DESCRIPTION, STABLEHLO, Bundle
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import LISTING, RECORD, SEEN


def open_stored(folder: Path) -> Run | Bundle:
    """Refuses at once if the folder's record is missing, damaged or of a newer format."""
    stored = Bundle(folder) if _is_bundle(folder) else Run(folder)
    _ = stored.record
    return stored


def is_stored(folder: Path) -> bool:
    """Whether this is the folder of a run, a sweep or a bundle. A hub model's has a config.json too."""
    begun = (folder / RECORD).is_file() and json_with("format", "format_version", "predictor")(folder / RECORD)
    return begun or _is_bundle(folder) or any((folder / name).exists() for name in (SEEN, LISTING))


def _is_bundle(folder: Path) -> bool:
    """Also one that has lost its description, so that the error names that file."""
    return (folder / DESCRIPTION).exists() or ((folder / STABLEHLO).exists() and not (folder / RECORD).exists())
