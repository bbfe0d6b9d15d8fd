"""A folder whose labels are in metadata files beside its images."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import Manifest, ReaderLog
from pdg_jax.data.readers.finder import Finder
from pdg_jax.data.readers.folders import Contents, require_utf8_names
from pdg_jax.data.readers.labels import parse_map
from pdg_jax.data.readers.levels import WRAPPER
from pdg_jax.data.readers.masks import count_masks, find_masks
from pdg_jax.data.readers.metadata import Metadata
from pdg_jax.data.readers.naming import split_name
from pdg_jax.data.readers.source import ImageFile, TableSource, TreeSource
from pdg_jax.data.readers.tables import finder_for, one_hot_columns
from pdg_jax.data.readers.walking import printable

# Above this share of the images, those in folders with no metadata are data, and not a README's figures.
MANY_UNLISTED = 0.1


@dataclass(frozen=True)
class ImageFolder(TableSource):
    """As in Hugging Face's `datasets`, the metadata come before the folders' names. `predict` gets every image."""

    metadata: Sequence[str] = ()

    @functools.cached_property
    def table(self) -> Metadata:
        return Metadata.open(self.path, [Path(file) for file in self.metadata], self.config)

    def open(self) -> tuple[Metadata, Finder]:
        return self.table, finder_for(self.path, self.config)

    def read(self) -> Manifest:
        if self._folders_give_labels:
            return self._tree.read()
        manifest, log = super().read(), ReaderLog()
        self._count_unlisted(self._unlisted(log), len(manifest.rows), log)
        return dataclasses.replace(manifest, findings=(*manifest.findings, *log.findings))

    def files(self) -> Iterator[ImageFile]:
        return self._tree.files()

    def fits_group_pattern(self, pattern: str) -> bool:
        return self._tree.fits_group_pattern(pattern)

    def raw_labels(self, label_map: dict[str, str]) -> Collection[str]:
        return self._tree.raw_labels(label_map) if self._folders_give_labels else super().raw_labels(label_map)

    @property
    def _tree(self) -> TreeSource:
        return TreeSource(self.config, self.path)

    @functools.cached_property
    def _images(self) -> list[str]:
        return Contents.of(self.path).images

    @property
    def _folders_give_labels(self) -> bool:
        """Whether the metadata have no labels, and there are folders that could be classes."""
        config, table = self.config, self.table
        if config.label_column != DataConfig.label_column or table.has(config.label_column):
            return False
        folders = {Path(file).parent for file in self._images}
        names = {name for folder in folders for name in folder.relative_to(self.path).parts}
        classes = [name for name in names if not (split_name(name) or WRAPPER.fullmatch(name.lower()))]
        return len(classes) > 1 and not one_hot_columns(table, config, parse_map(config.label_map))

    def _file_rows(self) -> pd.DataFrame:
        """One for each row of the metadata."""
        return pd.DataFrame([each[:2] for each in super().files()], columns=["path", "file"], dtype=object)

    def _find_groups(self, log: ReaderLog) -> pd.DataFrame:
        rows = super()._find_groups(log)
        if "domain" not in rows and self.config.domain_column:
            rows = rows.assign(**self.table.domains_by_folder(rows, self.config, log))
        files = [each.file for each in self.files()]
        return rows.drop_duplicates("file").set_index("file").reindex(files, fill_value="").reset_index()

    def _read_partly_labelled(self, known: set[str]) -> Manifest | None:
        if self._folders_give_labels:
            return self._tree._read_partly_labelled(known)
        manifest, log = super()._read_partly_labelled(known), ReaderLog()
        assert manifest
        log.extend(manifest)
        rows, unlisted = manifest.rows, self._unlisted(log)
        if len(manifest.domains) > 1:
            self._count_unlisted(unlisted, len(rows), log)
        elif unlisted:
            require_utf8_names(unlisted)
            log.say(f"{len(unlisted):,} image(s) are not in the metadata, and so have no label.")
            added = pd.DataFrame({"file": unlisted, "path": unlisted, "domain": manifest.domains[0]})
            rows = pd.concat([rows, added]).fillna("")
        if manifest.kind == "multilabel":
            log.labels, log.lists_every_label = manifest.classes, manifest.lists_every_label
        return Manifest.create(rows, log=log, blank_labels=True)

    def _unlisted(self, log: ReaderLog) -> list[str]:
        """The images that the metadata lack. Masks are counted apart."""
        listed = set(self._file_rows()["file"])
        unlisted = [file for file in self._images if file not in listed]
        masks = find_masks(self._images, self.path, self.config) - listed if unlisted else set()
        count_masks(masks, log)
        return [file for file in unlisted if file not in masks]

    def _count_unlisted(self, unlisted: Sequence[str], listed: int, log: ReaderLog) -> None:
        covered = tuple(f"{Path(file).parent}/" for file in self.metadata)

        def is_test(file: str) -> bool:
            names = map(split_name, Path(file).parent.relative_to(self.path).parts)
            return any(name and name.split == "test" for name in names)

        # A competition's test images have no labels.
        apart = [file for file in unlisted if not file.startswith(covered) and not is_test(file)]
        if len(apart) > MANY_UNLISTED * listed:
            message = f"image(s) under {self.path} lie in folders that have no metadata file, though others have one."
            advice = "Add one, or list the folders apart in data.sources. To read only folders' names, set data.levels."
            log.count("images_unlisted", map(printable, apart), message, advice, Outcome.QUESTION)
        else:
            message = f"image(s) under {self.path} are in none of its metadata files, and are left out."
            advice = "Add their rows. To take the labels from the folders' names instead, set data.levels."
            note = "image(s) are not in the metadata, and are left out."
            log.count("images_unlisted", map(printable, unlisted), message, advice, Outcome.FACT, note)
