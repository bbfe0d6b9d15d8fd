"""Which rows are for training, which for validation, and which are scored."""

import base64
import enum
import hashlib
import itertools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.findings import Finding
from pdg_jax.data.identity import file_keys, linked_rows, numbered
from pdg_jax.data.leaks import Side, first_sides, leak_findings, leaked_rows
from pdg_jax.data.manifest import ONLY_DOMAIN, Manifest, normalise_name, plain_domain
from pdg_jax.data.readers.naming import split_name
from pdg_jax.errors import UserError, listing, require, unknown
from pdg_jax.labels import LabelSpace, strata_of


class Use(enum.IntFlag):
    """What a row is used for."""

    TRAIN = 1
    VALIDATION = 2
    TARGET = 4
    # The part of a held-out domain that would have been its validation split. Only the oracle rule reads it.
    ORACLE = 8
    # Beside TARGET, for the source images that `data.fold` holds out.
    FOLD = 16


# Ends the name under which a domain's part of the held-out fold is scored.
FOLD_MARK = ":fold"


@dataclass(frozen=True)
class Split:
    """Row numbers of a manifest, by domain."""

    train: dict[str, np.ndarray]
    validation: dict[str, np.ndarray]
    targets: dict[str, np.ndarray]
    oracle: dict[str, np.ndarray]
    # The share of the sources that was to be drawn for validation: 0 if the data or the config name its images.
    drawn_fraction: float
    # How many images the leak gate left out of the scores, and how many it had to keep there.
    leaks_removed: int = 0
    leaks_kept: int = 0
    # What the gate found, if the split has just been drawn.
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest, uses: np.ndarray, order: np.ndarray, **fields: Any) -> "Split":
        """From each row's `Use`. Training rows take the `content_order`, since batches are drawn by position."""
        domains, names = manifest.rows["domain"], _target_names(manifest, uses)

        def by_name(use: Use, names: pd.Series) -> dict[str, np.ndarray]:
            chosen = names[uses[names.index] & use > 0]
            return {str(name): each.index.to_numpy() for name, each in chosen.groupby(chosen)}

        parts = by_name(Use.VALIDATION, domains), by_name(Use.TARGET, names), by_name(Use.ORACLE, domains)
        return cls(by_name(Use.TRAIN, domains.iloc[order]), *parts, **fields)

    @property
    def fold(self) -> dict[str, np.ndarray]:
        """The targets that are the held-out fold."""
        return {name: rows for name, rows in self.targets.items() if name.endswith(FOLD_MARK)}

    def to_json(self, order: np.ndarray) -> dict[str, Any]:
        """A run stores its split, which depends on a search for near copies and on the model that it continues."""
        uses = np.zeros(len(order), np.uint8)
        for use, parts in zip(Use, (self.train, self.validation, self.targets, self.oracle, self.fold), strict=True):
            uses[joined(parts)] |= use.value
        counts = {name: getattr(self, name) for name in ("drawn_fraction", "leaks_removed", "leaks_kept")}
        return counts | {"uses": base64.b64encode(zlib.compress(uses[order].tobytes())).decode()}

    @classmethod
    def from_json(cls, stored: dict[str, Any], manifest: Manifest, order: np.ndarray) -> "Split":
        uses = np.zeros(len(order), np.uint8)
        uses[order] = np.frombuffer(zlib.decompress(base64.b64decode(stored["uses"])), np.uint8)
        return cls.of(manifest, uses, order, **{name: each for name, each in stored.items() if name != "uses"})


def joined(parts: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *parts.values()])


def content_order(manifest: Manifest, config: DataConfig, digests: np.ndarray) -> np.ndarray:
    """The rows in an order that sorting a table does not change. DomainBed's split is defined by their own order."""
    if not config.draw_by_content or config.split == "domainbed":
        return np.arange(len(digests))
    rows = manifest.rows[["label", "domain", "group", "split"]].assign(file=file_keys(digests))
    return rows.sort_values(["file", "label", "domain", "group", "split"]).index.to_numpy()


def domainbed_order(seed: int, domain_index: int, count: int) -> np.ndarray:
    """DomainBed's permutation of a domain. Its first fifth is the out split."""
    digest = hashlib.md5(f"({seed}, {domain_index})".encode(), usedforsecurity=False).hexdigest()
    return np.random.RandomState(int(digest, 16) % 2**31).permutation(count)


def named_domains(names: str, manifest: Manifest, key: str) -> list[str]:
    """Domains from a comma-separated list, in any letter case. A name that itself has a comma can stand alone.

    The name of a source stands for all its domains, which are called SOURCE/DOMAIN.
    """
    known = {plain_domain(domain): domain for domain in manifest.domains}
    known |= {domain: domain for domain in manifest.domains}
    wanted = [names] if plain_domain(names) in known else [name.strip() for name in names.split(",") if name.strip()]
    found = []
    for name in wanted:
        own = [known.get(name, known[plain_domain(name)])] if plain_domain(name) in known else []
        if not own or plain_domain(name) in map(plain_domain, manifest.sources):
            own += [domain for domain in manifest.domains if plain_domain(domain).startswith(f"{plain_domain(name)}/")]
        if not own:
            error = unknown(f"domain in {key}", name, manifest.domains)
            if (named := split_name(name)) and (manifest.rows["split"] == named.split).any():
                raise UserError(f"{error} The data's own {named.split} split is followed without this key.")
            if manifest.domains == (ONLY_DOMAIN,):
                raise UserError(
                    f"Unknown domain in {key} {name!r}: the data were read as one domain, with the classes "
                    f"{listing(manifest.classes)}. If they have several, name a table's column with "
                    "data.domain_column, or the folders' levels with data.levels, as in domain/class."
                )
            raise error
        found += own
    return found


def split_rows(
    manifest: Manifest,
    config: DataConfig,
    seed: int,
    digests: np.ndarray,
    usable: np.ndarray,
    ties: np.ndarray | None = None,
    earlier: np.ndarray | Side = Side.UNUSED,
) -> Split:
    """Draws the split, and passes it through the leak gate. No label of a held-out domain affects the sources'.

    For each row: `digests` is its file's, `usable` whether it can be read, `ties` a number that one patient's or
    picture's rows share (by default, of groups and identical files), and `earlier` its side in the continued model.
    """
    rows = manifest.rows.assign(digest=numbered(digests, b""), key=file_keys(digests))
    ties = tied_rows(rows) if ties is None else ties
    rows = rows.assign(unit=ties, earlier=first_sides(np.broadcast_to(earlier, len(rows)), ties))
    order = content_order(manifest, config, digests)
    uses, drawn_fraction = _drawn_uses(rows, manifest, config, seed, order, usable)
    sides = np.select([uses & Use.TRAIN > 0, uses & Use.VALIDATION > 0, uses > 0], list(Side)[:3], Side.UNUSED)
    sides = np.where(usable, sides, Side.UNUSED)
    if not (sides == Side.TRAINING).any():
        cause = f"The domains are {listing(manifest.domains)}; check data.target."
        if rows["split"].isin(["validation", "test"]).all():
            cause = "The supplied split has only validation and test images. Give data.path the training images too."
        raise UserError(f"No images are left to train on. {cause}")

    leaked = removed = leaked_rows(sides, ties, earlier)
    if config.benchmark or not config.remove_leaks:
        removed = (sides != Side.UNUSED) & (rows["earlier"].to_numpy() < sides)
        if drawn_fraction:
            # DomainBed's permutation knows nothing of groups or copies. Those that it divides leave validation.
            source, units = uses & (Use.TRAIN | Use.VALIDATION) > 0, np.full(len(rows), -1)
            units[source] = tied_rows(rows[source])
            removed |= (sides == Side.VALIDATION) & np.isin(units, units[uses & Use.TRAIN > 0])
    kept = leaked & ~removed
    parts = _target_names(manifest, uses).where(sides == Side.TARGET, "")
    findings = tuple(leak_findings(rows.assign(side=sides, part=parts), ties, removed, kept, bool(config.benchmark)))
    counts = {"leaks_removed": int(removed.sum()), "leaks_kept": int(kept.sum())}
    uses = np.where(usable & ~removed, uses, 0)
    return Split.of(manifest, uses, order, drawn_fraction=drawn_fraction, findings=findings, **counts)


def _drawn_uses(
    rows: pd.DataFrame, manifest: Manifest, config: DataConfig, seed: int, order: np.ndarray, usable: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each row's `Use` before the leak gate, and the share of the sources that was drawn for validation."""
    held_out = rows["domain"].isin(named_domains(config.target, manifest, "data.target")).to_numpy()
    validators = rows["domain"].isin(named_domains(config.validation_domains, manifest, "data.validation_domains"))
    test = (rows["split"] == "test").to_numpy() & ~held_out
    source, fold = ~held_out & ~test, np.zeros(len(rows), bool)
    if config.folds:
        members = order[(source & usable)[order]]
        fold[members] = _folds(rows.iloc[members], manifest.space, config.folds, seed) == config.fold
        source &= ~fold

    def out_part(part: np.ndarray) -> np.ndarray:
        chosen, fraction = np.zeros(len(rows), bool), config.validation_fraction
        if config.split == "domainbed":
            chosen[part] = _domainbed_out(rows[part], manifest.domains, fraction, seed)
        elif not config.draw_by_content and part.any():
            chosen[part] = _stratified_out(_with_ranks_by_position(rows[part], seed), manifest.space, fraction)
        elif len(members := order[(part & usable)[order]]):
            chosen[members] = _stratified_out(
                _with_ranks_by_content(rows.iloc[members], seed), manifest.space, fraction
            )
        return chosen

    supplied, drawn_fraction = source & (rows["split"] == "validation").to_numpy(), 0.0
    if validators.any():
        validation = source & validators.to_numpy()
    elif config.split == "auto" and supplied.any():
        # Among several sources, some may supply no split.
        validation = supplied | out_part(source & (rows["split"] == "").to_numpy())
    else:
        validation, drawn_fraction = out_part(source), config.validation_fraction
    oracle = out_part(held_out)
    scored = test | fold | (held_out & ~oracle if config.target_part == "in" else held_out)
    parts = source & ~validation, validation, scored, oracle, fold
    uses = sum(use.value * part for use, part in zip(Use, parts, strict=True))
    return np.asarray(uses, np.uint8), drawn_fraction


def _target_names(manifest: Manifest, uses: np.ndarray) -> pd.Series:
    """What the scores of each row would be called. The test split of a domain that trains is DOMAIN:test."""
    domains = manifest.rows["domain"]
    names = domains.where(~domains.isin(domains[uses & Use.TRAIN > 0].unique()), domains + ":test")
    return names.mask(uses & Use.FOLD > 0, domains + FOLD_MARK)


def scored_parts(manifest: Manifest) -> dict[str, np.ndarray]:
    """The row numbers of each part of data that are only scored: its domains, divided by their split folders or shards.

    A part is called DOMAIN:FOLDER, or by one of the two names if the other adds nothing.
    """
    rows = manifest.rows
    one_folder = rows["split_folder"].nunique() == 1
    parts: dict[str, np.ndarray] = {}
    for (domain, folder), members in rows.groupby(["domain", "split_folder"]).indices.items():  # type: ignore[misc]
        named = split_name(folder)
        if not named:
            name = domain
        elif manifest.domains == (ONLY_DOMAIN,) or normalise_name(named.rest) == normalise_name(domain):
            name = folder
        elif one_folder:
            name = domain
        else:
            name = folder if len(manifest.domains) == 1 else f"{domain}:{folder}"
        parts[name] = np.union1d(parts.get(name, members), members)
    return parts


def _domainbed_out(rows: pd.DataFrame, domains: tuple[str, ...], fraction: float, seed: int) -> np.ndarray:
    out = np.zeros(len(rows), bool)
    for name, members in rows.groupby("domain").indices.items():
        out[members[domainbed_order(seed, domains.index(name), len(members))[: int(len(members) * fraction)]]] = True
    return out


def _with_ranks_by_content(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Low ranks are tried first. The earlier model's validation rows rank lowest, and its training rows have none."""
    # The keys are already random. An odd multiplier permutes them differently for each seed.
    ranks = (rows["key"].to_numpy() * (np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | 1)) / 2**64
    ranks = np.where(rows["earlier"] == Side.TRAINING, np.nan, ranks - (rows["earlier"] == Side.VALIDATION))
    return rows.assign(unit=pd.factorize(rows["unit"])[0], rank=ranks)


def _with_ranks_by_position(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Without `draw_by_content`: a row's rank depends on its position in its domain."""
    ranks = np.zeros(len(rows))
    for name, members in rows.groupby("domain").indices.items():
        ranks[members] = np.random.default_rng([seed, zlib.crc32(ascii(name).encode())]).random(len(members))
    return rows.assign(unit=tied_rows(rows), rank=ranks)


def _cells(rows: pd.DataFrame, space: LabelSpace) -> np.ndarray:
    """Numbers the pairs of a domain and a class, or of a domain and an image's rarest label."""
    classes = strata_of(space.encode(rows["label"]).values) if space.multilabel else "label"
    return rows.groupby(["domain", classes]).ngroup().to_numpy()


def _folds(rows: pd.DataFrame, space: LabelSpace, count: int, seed: int) -> np.ndarray:
    """Each row's fold. Each `unit`, from the largest, goes to the fold that is shortest of its domains and classes."""
    units, cells = pd.factorize(rows["unit"])[0], _cells(rows, space)
    sizes, totals = np.bincount(units), np.bincount(cells)
    require(
        count <= len(sizes),
        f"{count} folds are more than the {len(sizes)} group(s) of the source images, and no group is split. "
        "Ask for fewer folds or, if the groups are not patients, set data.group_column=''.",
    )
    members = np.split(cells[np.argsort(units, kind="stable")], sizes.cumsum()[:-1])
    taken, filled, folds = np.zeros((count, len(totals))), np.zeros(count), np.zeros(len(sizes), int)
    for unit in np.lexsort((np.random.default_rng(seed).random(len(sizes)), -sizes)):
        own = members[unit]
        fold = folds[unit] = np.lexsort((filled, taken[:, own] @ (1 / totals[own])))[0]
        np.add.at(taken[fold], own, 1)
        filled[fold] += len(own)
    return folds[units]


def _stratified_out(rows: pd.DataFrame, space: LabelSpace, fraction: float) -> np.ndarray:
    """Takes each `unit`, in order of its first `rank`, if that brings its (domain, class) cells nearer their share.

    scikit-learn's StratifiedGroupKFold has the same aim, but needs minutes for half a million rows.
    """
    units, cells = rows["unit"].to_numpy(), _cells(rows, space)
    parts = pd.DataFrame({"unit": units, "cell": cells}).value_counts(sort=False).reset_index(name="rows")
    first_rows = np.unique(units, return_index=True)[1]
    parts = parts.assign(rank=rows["rank"].to_numpy()[first_rows][parts["unit"]]).dropna().sort_values(["rank", "unit"])

    totals = np.bincount(cells).tolist()
    taken = [0] * len(totals)
    chosen = []
    visits = zip(*(parts[name].tolist() for name in ("unit", "cell", "rows")), strict=True)
    for unit, members in itertools.groupby(visits, key=lambda visit: visit[0]):
        shares = [(cell, count) for _, cell, count in members]
        change = sum(n * (2 * (taken[cell] - fraction * totals[cell]) + n) / totals[cell] for cell, n in shares)
        if change < 0 and all(taken[cell] + n < totals[cell] for cell, n in shares):
            chosen.append(unit)
            for cell, count in shares:
                taken[cell] += count
    return np.isin(units, chosen)


def tied_rows(rows: pd.DataFrame) -> np.ndarray:
    """Numbers the sets of rows that a group or identical bytes tie together, directly or through other rows."""
    return linked_rows(numbered(rows["group"], ""), rows["digest"].to_numpy())
