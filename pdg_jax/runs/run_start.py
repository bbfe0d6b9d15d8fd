"""What a run started from besides its data: a backbone and a method's code. It goes on only with the same."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

from pdg_jax.errors import listing, require
from pdg_jax.files.storage import fingerprint
from pdg_jax.methods import METHODS
from pdg_jax.methods.base import Method
from pdg_jax.models.architecture import AnyArchitecture, architecture_from_json


def method_digest(method: Method) -> str | None:
    """Of the file that defines a user's method. Ours have none, and nor has one that was typed into a notebook."""
    file = getattr(inspect.getmodule(type(method)), "__file__", None)
    if type(method) in METHODS.values() or not file or not file.endswith(".py"):
        return None
    return fingerprint(Path(file).read_bytes().decode(errors="replace").splitlines())


def check_method(run: Path, record: dict[str, Any], method: Method) -> None:
    require(
        record.get("method_digest") in (None, method_digest(method)),
        f"The file of the method {record['method']['name']} was edited after the run in {run} began. "
        "Undo that, or start again in another --workdir.",
    )


def architecture_of(record: dict[str, Any]) -> AnyArchitecture:
    return architecture_from_json(record["predictor"]["architecture"])


def check_backbone(run: Path, record: dict[str, Any], architecture: AnyArchitecture, tensors: str) -> None:
    """`tensors` is their fingerprint. The same tensors make another model with other heads, activation or mean."""
    before = dataclasses.asdict(architecture_of(record))
    changed = [
        f"{name} was {before[name]}, and is now {value}"
        for name, value in dataclasses.asdict(architecture).items()
        if name in before and value != before[name]
    ]
    details = f": {listing(changed, separator='; ')}" if changed else ""
    require(
        record["fingerprints"]["weights"] == tensors and not changed,
        f"The weights at model.pretrained have changed since the run in {run} began{details}. "
        "Restore them, or start again in another --workdir.",
    )
