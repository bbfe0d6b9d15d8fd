"""Finding the file that a table's cell means."""

import os
from pathlib import Path

from pdg_jax.data.manifest import folded
from pdg_jax.data.readers.folders import EXTENSIONS


class Finder:
    """Resolves paths under `root` that may have backslashes, another letter case, or no extension.

    Each folder is listed once, which on a network drive is far quicker than asking for every file.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[str, _Listing] = {}

    def matches(self, cell: str) -> list[str]:
        """The files that `cell` could mean: one, unless it is missing or ambiguous."""
        folder, slash, name = cell.replace("\\", "/").rpartition("/")
        if folder + slash not in self._listings:
            self._listings[folder + slash] = _Listing(self._folder(Path(folder + slash)))
        return self._listings[folder + slash].matches(name)

    def _folder(self, relative: Path) -> Path:
        folder = self.root / relative
        if folder.is_dir() or relative == relative.parent:
            return folder
        parent = self._folder(relative.parent)
        alike = [each for each in _names(parent) if folded(each) == folded(relative.name)]
        return parent / alike[0] if len(alike) == 1 else folder


class _Listing:
    def __init__(self, folder: Path) -> None:
        self.prefix = f"{folder}{os.sep}"
        self.names = set(_names(folder))
        self.loose: dict[str, list[str]] | None = None

    def matches(self, name: str) -> list[str]:
        if name in self.names:
            return [self.prefix + name]
        if self.loose is None:
            self.loose = {}
            for each in sorted(self.names):
                stem, dot, extension = folded(each).rpartition(".")
                for spelling in [stem + dot + extension] + [stem] * (dot + extension in EXTENSIONS):
                    self.loose.setdefault(spelling, []).append(each)
        return [self.prefix + each for each in self.loose.get(folded(name), [])]


def _names(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 - names alone, for millions of files
