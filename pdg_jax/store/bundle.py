"""Reading a bundle. Nothing here imports or runs code that the bundle names."""

import logging
from pathlib import Path
from typing import Any

from pdg_jax.errors import listing, require
from pdg_jax.files.storage import file_digest, read_versioned, require_keys

log = logging.getLogger(__name__)

KIND, VERSION = "bundle", 3
DESCRIPTION, WEIGHTS, STABLEHLO = "bundle.json", "model.safetensors", "model.stablehlo"
# The key of the description that says, in a sentence, that `adapt` found the model unfit for its site.
VERDICT = "verdict"
CURE = "Copy the bundle again, or export it again."


def read_description(folder: Path) -> dict[str, Any]:
    stored = read_versioned(folder / DESCRIPTION, KIND, VERSION)
    require_keys(stored, {"predictor": dict, "selected_step": int}, folder / DESCRIPTION, CURE)
    return stored


def whole_file(folder: Path, name: str, description: dict[str, Any]) -> Path:
    """The bundle's file of this name, checked against its digest. The first bundles have no digests."""
    file, expected = folder / name, description.get("sha256", {}).get(name)
    require(file.is_file(), f"{file} is missing. {CURE}")
    require(expected in (None, file_digest(file)), f"{file} is damaged or was edited: its SHA-256 differs. {CURE}")
    return file


def warn_of_verdict(folder: Path) -> None:
    if verdict := read_description(folder).get(VERDICT):
        log.warning("%s: %s", folder, verdict)


def warn_of_edits(folder: Path, description: dict[str, Any], in_use: dict[str, Any]) -> None:
    """The top-level keys are a copy, for programs that serve the graphs. Editing them changes no answer of ours."""
    differing = [
        f"{key} is {description[key]!r}, and the model's is {value!r}"
        for key, value in in_use.items()
        if description.get(key, value) != value
    ]
    if differing:
        log.warning(
            "%s disagrees with the model beside it: %s. The model's values are used.",
            *(folder / DESCRIPTION, listing(differing, separator="; ")),
        )
