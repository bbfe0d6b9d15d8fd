"""Writing files so that a crash leaves the old one or the new one, and reading the formats that carry a version."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from pdg_jax.errors import UserError, require


def cache_folder(name: str) -> Path:
    """A folder of things that can be made again: prepared images, compiled programs."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "pdg_jax"
    folder = Path(os.environ.get("PDG_JAX_CACHE", default)).expanduser().absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def fingerprint(value: Any) -> str:
    """A short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def digest_of(tensors: dict[str, np.ndarray]) -> str:
    """A short digest of named arrays."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(np.ascontiguousarray(tensor).data)
    return digest.hexdigest()[:20]


def output_file(out: str | os.PathLike[str], suffix: str, spared: Iterable[Path] = ()) -> Path:
    """The file that `--out` names, unless writing it would destroy one of `spared`, or a file of another kind."""
    path = Path(out).expanduser()
    require(path.suffix.lower() == suffix, f"--out takes the name of a {suffix} file, which {out} is not.")
    kept = {each.expanduser().resolve() for each in spared}
    require(path.resolve() not in kept, f"--out would overwrite {out}, which belongs to the data or the model.")
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file that takes the place of `path` once the block has ended well."""
    require(not path.is_dir(), f"{path} is a folder. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.incomplete")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path | None]:
    """Yields a scratch folder that becomes `folder`, or None if that exists. Other processes wait their turn."""
    with filelock.FileLock(f"{folder}.lock"):
        if folder.exists():
            yield None
            return
        scratch = Path(f"{folder}.incomplete")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
            scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors writes an array's buffer as it lies, so a transposed view would be scrambled.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(contiguous))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not a whole .safetensors file: {error}") from error


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Reads the JSON file that describes a stored thing, refusing other kinds and later versions."""
    require(path.is_file(), f"{path.parent} is not a {kind}: it has no {path.name}.")
    content = read_json(path)
    require(
        isinstance(content, dict) and content.get("format") == kind,
        f"{path.parent} is not a {kind}: its {path.name} describes something else.",
    )
    require(
        content["format_version"] <= newest,
        f"{path.parent} has format version {content['format_version']}, and this release reads up to {newest}. "
        "Upgrade pdg_jax to open it.",
    )
    return content
