"""What makes two images the same picture or the same patient's: within a data set, or by stored keys."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph

from pdg_jax.data.manifest import Manifest, loose_name, normalise_name, plain_domain
from pdg_jax.data.near_copies import STORED_BYTES, matching_hashes

# The key of a row that has no file or no group.
NO_KEY = 0


@dataclass(frozen=True)
class ImageKeys:
    """What is kept to recognise images later. Each array has a row for each image."""

    # 64 bits of the digest of the file's bytes.
    files: np.ndarray
    # From `near_copies.picture_hash`.
    hashes: np.ndarray
    # Digests of the group's id: alone, and with its domain's name.
    groups: np.ndarray
    # The same for the id without leading zeros and the like, which a spreadsheet may drop.
    loose_groups: np.ndarray
    domains: np.ndarray
    # As `data.group_scope`.
    scope: str

    @classmethod
    def of(
        cls, rows: pd.DataFrame, digests: np.ndarray, hashes: np.ndarray, sources: Sequence[str], scope: str
    ) -> "ImageKeys":
        """`rows` and `sources` are a manifest's, and `digests` are as `Prepared` has them."""
        ids = bare_ids(rows["group"], sources)
        groups, loose_groups = (
            np.column_stack([_keys_of(each), _keys_of(_in_domain(each, rows["domain"]))]) for each in (ids, _loose(ids))
        )
        return cls(file_keys(digests), hashes, groups, loose_groups, rows["domain"].to_numpy(), scope)

    @property
    def pictures(self) -> np.ndarray:
        """The part of each hash that a model stores."""
        return self.hashes[:, :STORED_BYTES]

    def take(self, rows: np.ndarray) -> "ImageKeys":
        arrays = (self.files, self.hashes, self.groups, self.loose_groups, self.domains)
        files, hashes, groups, loose_groups, domains = (each[rows] for each in arrays)
        return ImageKeys(files, hashes, groups, loose_groups, domains, self.scope)


def file_keys(digests: np.ndarray) -> np.ndarray:
    return digests.astype("S8").view("<u8")


def copy_sets(keys: ImageKeys) -> np.ndarray:
    """Numbers the images from 0 so that identical files and near copies share a number. It needs no pixels."""
    own, other = matching_hashes(keys.hashes, keys.pictures)
    return linked_rows(_components(own, other, len(keys.files)), numbered(keys.files, NO_KEY))


def numbered(values: np.ndarray | pd.Series, blank: object) -> np.ndarray:
    """A number for each distinct value, and -1 for `blank`."""
    return np.where(np.asarray(values == blank), -1, pd.factorize(values)[0])


def linked_rows(*columns: np.ndarray) -> np.ndarray:
    """Numbers the sets of rows that share a value in any column, directly or through other rows. -1 links nothing."""
    rows = pd.Series(np.arange(len(columns[0])))
    starts = [rows[column >= 0] for column in columns]
    ends = [rows.groupby(column).transform("first")[column >= 0] for column in columns]
    return _components(np.concatenate(starts), np.concatenate(ends), len(rows))


def _components(starts: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def patient_ids(manifest: Manifest, scope: str) -> pd.Series:
    """Each row's group, under a name that all the images of one patient share. Blank for a row with none.

    Ids belong to their entry of `data.sources`, unless so few recur in another that they must be the same patients.
    """
    groups, domains = manifest.rows["group"], manifest.rows["domain"]
    ids = _loose(bare_ids(groups, manifest.sources))
    if scope == "domain":
        return _in_domain(ids, domains)
    if scope == "auto" and manifest.sources:
        sources = groups.str.extract(_source_prefix(manifest.sources), expand=False).fillna("")
        if numbered_alike(ids, sources):
            return groups
    return ids


def numbered_alike(ids: pd.Series, domains: pd.Series) -> list[str]:
    """The domains of which most ids occur in another too, as they do where each site counts its patients from 1."""
    pairs = pd.DataFrame({"id": ids, "domain": domains})[ids != ""].drop_duplicates()
    shares = pairs["id"].duplicated(keep=False).groupby(pairs["domain"]).mean()
    return shares.index[shares > 0.5].tolist()


def bare_ids(groups: pd.Series, sources: Sequence[str]) -> pd.Series:
    """`17` for `north/17`, as `data.sources` names the group 17 of the source north."""
    if sources:
        groups = groups.str.replace(_source_prefix(sources), "", regex=True)
    return groups.map({name: normalise_name(name) for name in groups.unique()})


def _loose(ids: pd.Series) -> pd.Series:
    """A spreadsheet may have shortened 007 to 7. If they are two patients, keeping them together does no harm."""
    return ids.map({name: loose_name(name, "group") or name for name in ids.unique()})


def _source_prefix(sources: Iterable[str]) -> str:
    return f"(?i)^({'|'.join(re.escape(f'{name}/') for name in sorted(sources, key=len, reverse=True))})"


def _in_domain(ids: pd.Series, domains: pd.Series) -> pd.Series:
    return (domains.map({name: plain_domain(name) for name in domains.unique()}) + "/" + ids).where(ids != "", "")


def _keys_of(names: pd.Series) -> np.ndarray:
    numbers, distinct = pd.factorize(names)
    digests = b"".join(hashlib.sha256(ascii(name).encode()).digest()[:8] if name else bytes(8) for name in distinct)
    return np.frombuffer(digests, "<u8")[numbers]
