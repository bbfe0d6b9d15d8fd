"""Writing files so that a crash leaves the old one or the new one, and reading the formats that carry a version."""

import contextlib
import errno
import hashlib
import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from pdg_jax.errors import UserError, listing, require, require_served
from pdg_jax.urls import bucket_url, cache_root

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The cache's folders that hold users' images, and all of its folders.
CACHED_IMAGES = ("prepared", "audits", "buckets", "catalogue")
CACHED = (*CACHED_IMAGES, "compiled", "slurm", "synthetic")


def cache_bucket() -> str | None:
    """`PDG_JAX_CACHE`, if that is in a bucket. It then holds prepared images, and each host keeps its usual cache."""
    return bucket_url(os.environ.get("PDG_JAX_CACHE", ""))


def cache_folder(name: str) -> Path:
    """A private folder of things that can be made again: prepared images, compiled programs, copies of buckets."""
    given = cache_root()
    require_served(given, "PDG_JAX_CACHE")
    try:
        root = Path(given).expanduser().absolute()
        root.mkdir(0o700, parents=True, exist_ok=True)
        _make_cache_private(root)
        folder = root / name
        folder.mkdir(0o700, exist_ok=True)
        if not _is_own(folder):
            # Several users share this cache, and another came first.
            folder = root / f"{name}-{os.geteuid()}"
            folder.mkdir(0o700, exist_ok=True)
        make_private(folder)
    except (OSError, RuntimeError) as error:  # The second is for a user who has no home folder.
        fix = "Set PDG_JAX_CACHE to a writable folder of your own."
        raise UserError(f"Cannot make a private cache in {given}: {error}. {fix}") from error
    return folder


def _make_cache_private(root: Path) -> None:
    """A root that holds other things, or is shared as /tmp is, keeps its mode. Only our folders in it change."""
    is_shared = not _is_own(root) or root.stat().st_mode & stat.S_ISVTX
    ours = not is_shared and all(each.name in CACHED for each in root.iterdir())
    for folder in [root] if ours else (root / name for name in CACHED_IMAGES):
        if folder.is_dir() and _is_own(folder):
            make_private(folder)


def _is_own(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


def make_private(path: Path) -> None:
    """Takes all rights from everyone but the owner."""
    if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
        path.chmod(mode & ~0o077)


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


def state_of(file: Path) -> tuple[int, int]:
    """Its size and modification time."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def file_digest(path: Path) -> str:
    """As `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch file, which no other writer shares. It becomes `path` once the block has ended without an error.

    A `durable` one reaches the disk first.
    """
    require(not path.is_dir(), f"{path} is a folder. Give the name of a file to write.")
    scratch = path.with_name(f".{path.name[:40]}.{secrets.token_hex(8)}.incomplete")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch(exist_ok=False)
    except OSError as error:
        raise _unwritable(path, error) from error
    try:
        yield scratch
        if durable:
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise _unwritable(path, error) from error
    finally:
        scratch.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> UserError:
    if error.errno in NO_ROOM:
        return UserError(f"Cannot write {path}: {error.strerror}. Free some space there, and try again.")
    cause = "part of its path is a file" if error.errno in (errno.EEXIST, errno.ENOTDIR) else error.strerror
    return UserError(f"Cannot write {path}: {cause}. Choose a folder in which you may write.")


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
        raise UserError(f"{path} is not a complete .safetensors file: {error}") from error


def require_keys(content: Any, types: Mapping[str, Any], path: Path, advice: str) -> None:
    """Refuses the content of a JSON file unless it has these keys, with values of these types."""
    require(isinstance(content, dict), f"{path} is damaged or was edited: it is not a JSON object. {advice}")
    wrong = [key for key, kind in types.items() if key not in content or not isinstance(content[key], kind)]
    require(not wrong, f"{path} is damaged or was edited: it lacks a usable {listing(wrong)}. {advice}")


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Reads the JSON file that describes a stored thing, refusing other kinds and later versions."""
    require(path.is_file(), f"{path.parent} is not a {kind}: it has no {path.name}.")
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != kind:
        raise UserError(f"{path.parent} is not a {kind}: its {path.name} describes something else.")
    require_keys(content, {"format_version": int}, path, "Restore it from a copy.")
    if (version := content["format_version"]) > newest:
        raise UserError(f"{path.parent} has format version {version}, above {newest}. Upgrade pdg_jax.")
    return content
