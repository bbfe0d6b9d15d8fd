"""A hub name, a folder or a file to its tensors and the JSON files beside them."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - lets NumPy, and so safetensors, read bfloat16
import numpy as np

from pdg_jax.errors import UserError, bucket_url, listing, require, unknown
from pdg_jax.files.storage import read_tensors
from pdg_jax.models.architecture import IMAGENET_MEAN, IMAGENET_STD
from pdg_jax.pretrained import folders
from pdg_jax.pretrained.hub import LOCAL_ROUTE, HubName, cached, download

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


@dataclass(frozen=True)
class Source:
    tensors: dict[str, np.ndarray]
    # Those of `folders.DOCUMENTS` that lie beside the weights, by their stems.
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
        described = any(map(path.match, (*folders.LIBRARY_FILES, folders.OPEN_CLIP_PICKLE)))
        documents = folders.documents_in(path.parent) if described else {}
        return Source(_read_file(path), documents)
    if path.is_dir():
        return Source(_read_folder(path, name), folders.documents_in(path))
    on_hub = HubName.parse(name)
    folder = download(on_hub)
    return Source(_read_folder(folder, name), folders.documents_in(folder), on_hub.repository)


def needs_download(name: str) -> bool:
    """Whether `read_source` may fetch these from a hub. Refuses a name that is malformed or unknown."""
    if name.startswith("torchvision:"):
        _torch(_torchvision_file(name.removeprefix("torchvision:")))
        return True
    return not (bucket_url(name) or Path(name).expanduser().exists() or cached(HubName.parse(name)))


def _read_folder(folder: Path, name: str) -> dict[str, np.ndarray]:
    files = folders.weight_files(folder)
    require(files, f"{name} has no weights: expected one of {listing(folders.WEIGHT_FILES)}.")
    require(
        len(files) == 1 or all("-of-" in file.name for file in files),
        f"{name} has several weight files. Give one of: {listing(files)}",
    )
    missing = folders.missing_shards(files)
    require(not missing, f"{name} is incomplete: it lacks {listing(missing, 3)}. Download or copy it again.")
    return {key: value for file in files for key, value in _read_file(file).items()}


def _read_file(path: Path) -> dict[str, np.ndarray]:
    if path.suffix in folders.PICKLES:
        torch = _torch(path.name)
        try:
            # MAE's scripts, and so RETFound's, save their command line too. A Namespace holds values and runs nothing.
            with torch.serialization.safe_globals([argparse.Namespace]):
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
    tensors = next((stored[key] for key in CHECKPOINT_KEYS if key in stored), stored)
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
