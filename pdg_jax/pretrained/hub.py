"""Weights from the Hugging Face hub, named as OWNER/MODEL or OWNER/MODEL@REVISION."""

import re
from pathlib import Path
from typing import NamedTuple

from pdg_jax.errors import UserError, brief, require
from pdg_jax.pretrained.folders import DOCUMENTS, PICKLES, WEIGHT_FILES, documents_in, missing_shards, weight_files

LOCAL_ROUTE = "Without a network, download it elsewhere and give the folder or file instead."
TOKEN = "run `hf auth login`, or set HF_TOKEN to a token of that account"


class HubName(NamedTuple):
    repository: str
    # A branch, a tag or a commit. None is the main branch.
    revision: str | None

    @classmethod
    def parse(cls, name: str) -> "HubName":
        repository, pinned, revision = re.sub(r"^hf[-_]hub:", "", name).partition("@")
        if re.fullmatch(r"(vit|deit3?)_\w+(\.\w+)?|(eva|beit3|(wide_)?resne)\w+\.\w+", repository):
            repository = f"timm/{repository}"
        require(
            re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository)
            and not repository.endswith((".safetensors", *PICKLES))
            and not Path(repository).parent.is_dir(),
            f"{name} does not exist. Weights are a file, a folder, or a hub name such as facebook/dinov2-small.",
        )
        require(
            not pinned or (re.fullmatch(r"\w[\w./-]*", revision) and ".." not in revision),
            f"In {name}, a branch, a tag or a commit must follow the @.",
        )
        return cls(repository, revision or None)


def cached(name: HubName) -> Path | None:
    """The folder in the hub's cache, if it has all the weights and their normalisation."""
    import huggingface_hub

    for stem in DOCUMENTS:
        file = huggingface_hub.try_to_load_from_cache(name.repository, f"{stem}.json", revision=name.revision)
        if isinstance(file, str):
            folder = Path(file).parent
            files = weight_files(folder)
            return folder if files and not missing_shards(files) and _has_normalisation(folder) else None
    return None


def _has_normalisation(folder: Path) -> bool:
    """transformers leaves it out when it loads only a model."""
    documents = documents_in(folder)
    if "config" not in documents:
        return "open_clip_config" in documents
    return len(documents) > 1 or "pretrained_cfg" in documents["config"]


def download(name: HubName) -> Path:
    """A model that the hub's cache holds needs no network. Only the preferred form of its weights is fetched."""
    import huggingface_hub

    if complete := cached(name):
        return complete
    try:
        for pattern in WEIGHT_FILES:
            wanted = {"allow_patterns": ["*config.json", pattern], "ignore_patterns": ["*/*"]}
            folder = Path(huggingface_hub.snapshot_download(name.repository, revision=name.revision, **wanted))  # type: ignore[call-overload]
            if any(file.match(pattern) for file in weight_files(folder)):
                break
    except Exception as error:  # The hub's client raises its own errors, those of its HTTP library, and the system's.
        raise UserError(f"Could not download {name.repository} from Hugging Face: {_cause(error, name)}") from error
    return folder


def _cause(error: Exception, name: HubName) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    for each in (error, error.__cause__):
        if isinstance(each, GatedRepoError):
            return f"it is gated. Accept its terms at https://huggingface.co/{name.repository}, and then {TOKEN}."
        if isinstance(each, RevisionNotFoundError):
            return f"it has no branch, tag or commit {name.revision or 'main'}."
        if isinstance(each, RepositoryNotFoundError):
            return f"there is no such model, or it is private. Check the name. If an account has access, {TOKEN}."
        if getattr(getattr(each, "response", None), "status_code", None) in (401, 403):
            return f"access was refused. If an account has access, {TOKEN}.\n{LOCAL_ROUTE}"
    return f"{brief(error)}\n{LOCAL_ROUTE}"
