"""A hub name, a folder or a file to its tensors and the JSON files beside them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - lets NumPy, and so safetensors, read bfloat16
import numpy as np

from pdg_jax.errors import UserError, brief, listing, require, unknown
from pdg_jax.files.storage import read_json, read_tensors

PICKLES = (".pth", ".pt", ".bin", ".ckpt")
# In order of preference. A large model is cut into several files.
WEIGHT_FILES = ("model*.safetensors", "open_clip_model.safetensors", "pytorch_model*.bin", "*.safetensors", "*.pth")
TORCHVISION_FILES = {"vit_b_16": "vit_b_16-c867db91.pth", "vit_l_16": "vit_l_16-852ce7e3.pth"}
TORCHVISION_HOME = "https://download.pytorch.org/models/"
LOCAL_ROUTE = "Without a network, download it elsewhere and give the folder or file instead."


@dataclass(frozen=True)
class Source:
    tensors: dict[str, np.ndarray]
    # config.json, preprocessor_config.json and open_clip_config.json, by their stems.
    documents: dict[str, Any] = field(default_factory=dict)


def read_source(name: str) -> Source:
    path = Path(name).expanduser()
    if name.startswith("torchvision:"):
        return Source(_torchvision(name.removeprefix("torchvision:")))
    if path.is_file():
        # A folder of downloads may hold some other model's config, so only the hub's own file names claim one.
        described = any(path.match(pattern) for pattern in WEIGHT_FILES[:3])
        return Source(_read_file(path), _documents(path.parent) if described else {})
    folder = path if path.is_dir() else _download(name)
    files = _weight_files(folder)
    require(files, f"{name} has no weights: expected one of {listing(WEIGHT_FILES)}.")
    require(
        len(files) == 1 or all("-of-" in file.name for file in files),
        f"{name} has several weight files. Give one of: {listing(files)}",
    )
    return Source({key: value for file in files for key, value in _read_file(file).items()}, _documents(folder))


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)), [])


def _documents(folder: Path) -> dict[str, Any]:
    paths = (folder / f"{stem}.json" for stem in ("config", "preprocessor_config", "open_clip_config"))
    return {path.stem: read_json(path) for path in paths if path.is_file()}


def needs_download(name: str) -> bool:
    """Whether `read_source` may use the network. Refuses a name that it would refuse at sight."""
    if name.startswith("torchvision:"):
        _torch(_torchvision_file(name.removeprefix("torchvision:")))
        return True
    return not Path(name).expanduser().exists() and not _in_hub_cache(_repository(name))


def _repository(name: str) -> str:
    repository = re.sub(r"^hf[-_]hub:", "", name)
    if re.fullmatch(r"(vit|deit3?)_\w+(\.\w+)?", repository):
        repository = f"timm/{repository}"
    require(
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository)
        and not repository.endswith((".safetensors", *PICKLES))
        and not Path(repository).parent.is_dir(),
        f"{name} does not exist. Weights are a file, a folder, or a hub name such as facebook/dinov2-small.",
    )
    return repository


def _in_hub_cache(repository: str) -> Path | None:
    import huggingface_hub

    config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
    complete = isinstance(config, str) and _weight_files(Path(config).parent) and _normalised(Path(config).parent)
    return Path(str(config)).parent if complete else None


def _download(name: str) -> Path:
    """A model that is in the hub's cache needs no network."""
    import huggingface_hub

    repository = _repository(name)
    if cached := _in_hub_cache(repository):
        return cached
    try:
        for pattern in WEIGHT_FILES[:3]:
            folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=["*config.json", pattern]))
            if _weight_files(folder):
                break
    except Exception as error:  # The hub's client raises its own errors, those of its HTTP library, and the system's.
        raise UserError(f"Could not download {repository} from Hugging Face: {brief(error)}\n{LOCAL_ROUTE}") from error
    return folder


def _normalised(folder: Path) -> bool:
    """Whether a cached download has the normalisation, which transformers leaves out when it loads only a model."""
    documents = _documents(folder)
    return len(documents) > 1 or "pretrained_cfg" in documents["config"]


def _read_file(path: Path) -> dict[str, np.ndarray]:
    if path.suffix in PICKLES:
        torch = _torch(path.name)
        try:
            return _arrays(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # Whatever the unpickler makes of a damaged or hostile file.
            raise UserError(
                f"{path} is damaged, or holds more than tensors, and nothing else is unpickled. "
                f"Save the state_dict alone. ({type(error).__name__})"
            ) from error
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
        raise UserError(
            f"Reading {file} needs PyTorch: pip install torch (the `pth` extra). "
            "Or choose other weights, such as --config.model.pretrained=facebook/dinov2-small."
        ) from error
    return torch


def _arrays(stored: dict[str, Any]) -> dict[str, np.ndarray]:
    """Training scripts keep the weights under one of a few keys."""
    tensors = next((stored[key] for key in ("model", "state_dict", "model_state_dict") if key in stored), stored)
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
