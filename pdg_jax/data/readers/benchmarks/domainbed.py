"""DomainBed's five sets of photographs and drawings: in its data folder, as their archives unpack, or in Parquet."""

import dataclasses
from pathlib import Path

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.readers.benchmarks.published import differences, subfolder
from pdg_jax.data.readers.source import TableSource, TreeSource

# The benchmark's name, and then what else its folder may be called.
FOLDERS = {
    "pacs": ("PACS", "kfold"),
    "vlcs": ("VLCS",),
    "officehome": ("OfficeHome", "OfficeHomeDataset_10072016"),
    "terraincognita": ("TerraIncognita",),
    "domainnet": ("DomainNet",),
}
CLASS_COUNTS = {"pacs": 7, "vlcs": 5, "officehome": 65, "terraincognita": 10, "domainnet": 345}
PUBLISHED = {
    "pacs": {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
    "vlcs": {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
    "officehome": {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
    "terraincognita": {"location_100": 4741, "location_38": 9736, "location_43": 3970, "location_46": 5883},
    # After DomainBed has deleted its duplicates.
    "domainnet": {"clipart": 48_129, "infograph": 51_605, "painting": 72_266}
    | {"quickdraw": 172_500, "real": 172_947, "sketch": 69_128},
}


def domainbed_tree(root: Path, config: DataConfig) -> Manifest:
    """As in DomainBed, DomainNet's official train and test lists are not used."""
    while inner := subfolder(root, *FOLDERS[config.benchmark]):
        root = inner
    return _compared(TreeSource(config, root).with_keys(label_map=()).read(), config.benchmark)


def domainbed_parquet(source: TableSource) -> Manifest:
    """The shards' splits are pooled, since DomainBed draws its own."""
    manifest = _compared(source.with_keys(split_column="").read(), source.config.benchmark)
    note = "A Parquet copy has its own order of rows, so a seed need not give the split that it gives in DomainBed."
    return dataclasses.replace(manifest, notes=(*manifest.notes, note))


def _compared(manifest: Manifest, benchmark: str) -> Manifest:
    name, classes = FOLDERS[benchmark][0], len(manifest.classes)
    notes = differences(name, manifest.rows["domain"], PUBLISHED[benchmark])
    if classes != CLASS_COUNTS[benchmark]:
        notes.append(f"The published {name} has {CLASS_COUNTS[benchmark]} classes, and these data have {classes}.")
    return dataclasses.replace(manifest, notes=tuple(notes))
