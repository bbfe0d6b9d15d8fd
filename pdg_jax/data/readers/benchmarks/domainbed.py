"""PACS, VLCS, OfficeHome and DomainNet, in DomainBed's data folder or as their archives unpack."""

import dataclasses
from pathlib import Path

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.readers.benchmarks.published import differences, subfolder
from pdg_jax.data.readers.folders import read_tree


def pacs(root: Path, config: DataConfig) -> Manifest:
    counts = {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}
    return _tree(root, ("PACS", "kfold"), counts, classes=7)


def vlcs(root: Path, config: DataConfig) -> Manifest:
    return _tree(root, ("VLCS",), {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376}, classes=5)


def officehome(root: Path, config: DataConfig) -> Manifest:
    counts = {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357}
    return _tree(root, ("OfficeHome", "OfficeHomeDataset_10072016"), counts, classes=65)


def domainnet(root: Path, config: DataConfig) -> Manifest:
    """As in DomainBed, the official train and test lists are not used."""
    counts = {
        "clipart": 48_129,
        "infograph": 51_605,
        "painting": 72_266,
        "quickdraw": 172_500,
        "real": 172_947,
        "sketch": 69_128,
    }
    return _tree(root, ("DomainNet",), counts, classes=345)


def _tree(root: Path, folders: tuple[str, ...], counts: dict[str, int], classes: int) -> Manifest:
    while inner := subfolder(root, *folders):
        root = inner
    manifest = read_tree(root)
    notes = differences(folders[0], manifest.rows["domain"], counts)
    if len(manifest.classes) != classes:
        notes.append(f"The published {folders[0]} has {classes} classes, and these data have {len(manifest.classes)}.")
    return dataclasses.replace(manifest, notes=tuple(notes))
