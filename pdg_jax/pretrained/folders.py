"""A folder of foreign weights: which of its files are read, and whether all of them are there."""

import re
from pathlib import Path
from typing import Any

from pdg_jax.errors import require
from pdg_jax.files.storage import read_json

PICKLES = (".pth", ".pt", ".bin", ".ckpt")
# The names that the libraries write, with a config beside them. A large model is cut into several files.
LIBRARY_FILES = ("model*.safetensors", "open_clip_model.safetensors", "pytorch_model*.bin")
OPEN_CLIP_PICKLE = "open_clip_pytorch_model.bin"
# In order of preference.
WEIGHT_FILES = (*LIBRARY_FILES, "*.safetensors", "*.pth", OPEN_CLIP_PICKLE, "*.pt", "*.ckpt")
DOCUMENTS = ("config", "preprocessor_config", "processor_config", "open_clip_config")
SHARD = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})(\.\w+)")


def weight_files(folder: Path) -> list[Path]:
    """In the hub's cache, a file that never arrived may be a link to nothing."""
    found = (sorted(file for file in folder.glob(pattern) if file.is_file()) for pattern in WEIGHT_FILES)
    return next(filter(None, found), [])


def missing_shards(files: list[Path]) -> list[str]:
    """Each shard's name says how many there are."""
    shards = filter(None, (SHARD.fullmatch(file.name) for file in files))
    sets = {(found[1], len(found[2]), found[3], found[4]) for found in shards}
    expected = {
        f"{stem}-{number:0{digits}}-of-{count}{suffix}"
        for stem, digits, count, suffix in sets
        for number in range(1, int(count) + 1)
    }
    return sorted(expected - {file.name for file in files})


def documents_in(folder: Path) -> dict[str, Any]:
    paths = [path for stem in DOCUMENTS if (path := folder / f"{stem}.json").is_file()]
    documents = {path.stem: read_json(path) for path in paths}
    for path in paths:
        require(isinstance(documents[path.stem], dict), f"{path} is not a JSON object, as a config is.")
    return documents
