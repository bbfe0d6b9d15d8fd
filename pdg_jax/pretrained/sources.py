"""A folder, a file or a hub name (OWNER/MODEL[@REVISION]) to its tensors and the JSON files beside them."""

import argparse
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - lets NumPy, and so safetensors, read bfloat16
import numpy as np

from pdg_jax.errors import UserError, brief, listing, require, unknown
from pdg_jax.files.storage import read_json, read_tensors
from pdg_jax.models.architecture import IMAGENET_MEAN, IMAGENET_STD
from pdg_jax.urls import bucket_url

# Each is torchvision's IMAGENET1K_V1, but for those named v2.
TORCHVISION_FILES = {
    "vit_b_16": "vit_b_16-c867db91.pth",
    "vit_l_16": "vit_l_16-852ce7e3.pth",
    "resnet18": "resnet18-f37072fd.pth",
    "resnet34": "resnet34-b627a593.pth",
    "resnet50": "resnet50-0676ba61.pth",
    "resnet101": "resnet101-63fe2227.pth",
    "resnet152": "resnet152-394f9c45.pth",
    "resnet50_v2": "resnet50-11ad3fa6.pth",
    "resnet101_v2": "resnet101-cd907fc2.pth",
    "resnet152_v2": "resnet152-f82ba261.pth",
}
TORCHVISION_HOME = "https://download.pytorch.org/models/"
# Training scripts keep the weights under one of these keys.
CHECKPOINT_KEYS = ("model", "state_dict", "model_state_dict", "module", "teacher")
PICKLES = (".pth", ".pt", ".bin", ".ckpt")
# The names that the libraries write, with a config beside them. A large model is cut into several files.
LIBRARY_FILES = ("model*.safetensors", "open_clip_model.safetensors", "pytorch_model*.bin")
OPEN_CLIP_PICKLE = "open_clip_pytorch_model.bin"
# In order of preference.
WEIGHT_FILES = (*LIBRARY_FILES, "*.safetensors", "*.pth", OPEN_CLIP_PICKLE, "*.pt", "*.ckpt")
DOCUMENTS = ("config", "preprocessor_config", "processor_config", "open_clip_config")
SHARD = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})(\.\w+)")
LOCAL_ROUTE = "Without a network, download it elsewhere and give the folder or file instead."
TOKEN = "run `hf auth login`, or set HF_TOKEN to a token of that account"


@dataclass(frozen=True)
class Source:
    tensors: dict[str, np.ndarray]
    # Those of `DOCUMENTS` that lie beside the weights, by their stems.
    documents: dict[str, Any] = field(default_factory=dict)
    # On the hub, if that is where the weights came from.
    repository: str = ""


def read_source(name: str) -> Source:
    path = Path(name).expanduser()
    if name.startswith("torchvision:"):
        pixels = {"image_mean": list(IMAGENET_MEAN), "image_std": list(IMAGENET_STD)}
        return Source(_torchvision(name.removeprefix("torchvision:")), {"preprocessor_config": pixels})
    if path.is_file():
        # A folder of downloads may hold some other model's config, so only the libraries' own file names claim one.
        described = any(map(path.match, (*LIBRARY_FILES, OPEN_CLIP_PICKLE)))
        return Source(_read_file(path), _documents_in(path.parent) if described else {})
    if path.is_dir():
        return Source(_read_folder(path, name), _documents_in(path))
    repository, revision = _parse_hub_name(name)
    folder = _download(repository, revision)
    return Source(_read_folder(folder, name), _documents_in(folder), repository)


def needs_download(name: str) -> bool:
    """Whether `read_source` may fetch these from a hub. Refuses a name that is malformed or unknown."""
    if name.startswith("torchvision:"):
        _torch(_torchvision_file(name.removeprefix("torchvision:")))
        return True
    return not (bucket_url(name) or Path(name).expanduser().exists() or _cached(*_parse_hub_name(name)))


def _read_folder(folder: Path, name: str) -> dict[str, np.ndarray]:
    files = _weight_files(folder)
    require(files, f"{name} has no weights: expected one of {listing(WEIGHT_FILES)}.")
    if len(files) != 1 and not all("-of-" in file.name for file in files):
        raise UserError(f"{name} has several weight files. Give one of: {listing(files)}")
    missing = _missing_shards(files)
    require(not missing, f"{name} is incomplete: it lacks {listing(missing, 3)}. Download or copy it again.")
    return {key: value for file in files for key, value in _read_file(file).items()}


def _read_file(path: Path) -> dict[str, np.ndarray]:
    if path.suffix in PICKLES:
        torch = _torch(path.name)
        try:
            # MAE's scripts, and so RETFound's, save their command line too. A Namespace holds values and runs nothing.
            with torch.serialization.safe_globals([argparse.Namespace]):
                return _arrays(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # Whatever the unpickler makes of a damaged or hostile file.
            fix = f"Save the state_dict alone, since nothing else is unpickled. ({type(error).__name__})"
            raise UserError(f"{path} is damaged, or holds more than tensors. {fix}") from error
    return read_tensors(path)


def _torchvision_file(name: str) -> str:
    if name not in TORCHVISION_FILES:
        raise unknown("torchvision model", name, TORCHVISION_FILES)
    return TORCHVISION_FILES[name]


def _torchvision(name: str) -> dict[str, np.ndarray]:
    file = _torchvision_file(name)
    url, hub = TORCHVISION_HOME + file, _torch(file).hub
    try:
        return _arrays(hub.load_state_dict_from_url(url, map_location="cpu", check_hash=True, weights_only=True))
    except (OSError, RuntimeError) as error:
        raise UserError(f"Could not download {url}: {error}\n{LOCAL_ROUTE}") from error


def _torch(file: str) -> Any:
    try:
        import torch
    except ImportError as error:
        other = "Or choose other weights, such as --config.model.pretrained=facebook/dinov2-small."
        raise UserError(f"Reading {file} needs PyTorch: pip install torch (the `pth` extra). {other}") from error
    return torch


def _arrays(stored: dict[str, Any]) -> dict[str, np.ndarray]:
    tensors = next((stored[key] for key in CHECKPOINT_KEYS if key in stored), stored)
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}


def _weight_files(folder: Path) -> list[Path]:
    """In the hub's cache, a file that never arrived may be a link to nothing."""
    found = (sorted(file for file in folder.glob(pattern) if file.is_file()) for pattern in WEIGHT_FILES)
    return next(filter(None, found), [])


def _missing_shards(files: list[Path]) -> list[str]:
    """Each shard's name says how many there are."""
    expected = set[str]()
    for found in filter(None, (SHARD.fullmatch(file.name) for file in files)):
        stem, number, count, suffix = found.groups()
        expected.update(f"{stem}-{each:0{len(number)}}-of-{count}{suffix}" for each in range(1, int(count) + 1))
    return sorted(expected - {file.name for file in files})


def _documents_in(folder: Path) -> dict[str, Any]:
    paths = [path for stem in DOCUMENTS if (path := folder / f"{stem}.json").is_file()]
    documents = {path.stem: read_json(path) for path in paths}
    for path in paths:
        require(isinstance(documents[path.stem], dict), f"{path} is not a JSON object, as a config is.")
    return documents


def _parse_hub_name(name: str) -> tuple[str, str | None]:
    """The repository, and the branch, tag or commit. None is the main branch."""
    repository, pinned, revision = re.sub(r"^hf[-_]hub:", "", name).partition("@")
    if re.fullmatch(r"(vit|deit3?)_\w+(\.\w+)?|(eva|beit3|(wide_)?resne)\w+\.\w+", repository):
        repository = f"timm/{repository}"
    is_file = repository.endswith((".safetensors", *PICKLES))
    if is_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository) or Path(repository).parent.is_dir():
        raise UserError(f"{name} does not exist. Give a file, a folder, or a hub name such as facebook/dinov2-small.")
    if pinned and (not re.fullmatch(r"\w[\w./-]*", revision) or ".." in revision):
        raise UserError(f"In {name}, a branch, a tag or a commit must follow the @.")
    return repository, revision or None


def _cached(repository: str, revision: str | None) -> Path | None:
    """The folder in the hub's cache, if it has all the weights and their normalisation."""
    import huggingface_hub

    for stem in DOCUMENTS:
        file = huggingface_hub.try_to_load_from_cache(repository, f"{stem}.json", revision=revision)
        if isinstance(file, str):
            folder = Path(file).parent
            files = _weight_files(folder)
            documents = _documents_in(folder) if files and not _missing_shards(files) else {}
            # transformers leaves out the normalisation when it loads only a model.
            if "config" not in documents:
                return folder if "open_clip_config" in documents else None
            return folder if len(documents) > 1 or "pretrained_cfg" in documents["config"] else None
    return None


def _download(repository: str, revision: str | None) -> Path:
    """A model that the hub's cache holds needs no network. Only the preferred form of its weights is fetched."""
    import huggingface_hub

    if complete := _cached(repository, revision):
        return complete
    try:
        for pattern in WEIGHT_FILES:
            wanted = {"allow_patterns": ["*config.json", pattern], "ignore_patterns": ["*/*"]}
            folder = Path(huggingface_hub.snapshot_download(repository, revision=revision, **wanted))  # type: ignore[call-overload]
            if any(file.match(pattern) for file in _weight_files(folder)):
                break
    except Exception as error:  # The hub's client raises its own errors, those of its HTTP library, and the system's.
        cause = _cause(error, repository, revision)
        raise UserError(f"Could not download {repository} from Hugging Face: {cause}") from error
    return folder


def _cause(error: Exception, repository: str, revision: str | None) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    for each in (error, error.__cause__):
        if isinstance(each, GatedRepoError):
            return f"it is gated. Accept its terms at https://huggingface.co/{repository}, and then {TOKEN}."
        if isinstance(each, RevisionNotFoundError):
            return f"it has no branch, tag or commit {revision or 'main'}."
        if isinstance(each, RepositoryNotFoundError):
            return f"there is no such model, or it is private. Check the name. If an account has access, {TOKEN}."
        if getattr(getattr(each, "response", None), "status_code", None) in (401, 403):
            return f"access was refused. If an account has access, {TOKEN}.\n{LOCAL_ROUTE}"
    return f"{brief(error)}\n{LOCAL_ROUTE}"
