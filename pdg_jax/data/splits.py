"""Which rows train, which validate, and which are scored."""

import hashlib
import itertools
import zlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import ONLY_DOMAIN, Manifest, folded, plain_domain
from pdg_jax.data.readers.split_names import split_name
from pdg_jax.errors import UserError, listing, require, unknown


@dataclass(frozen=True)
class Split:
    """Row numbers of a manifest, by domain."""

    train: dict[str, np.ndarray]
    validation: dict[str, np.ndarray]
    targets: dict[str, np.ndarray]
    # The part of each held-out domain that would have validated. Only the oracle rule reads it.
    oracle: dict[str, np.ndarray]
    # The share of the sources that was to be drawn for validation: 0 if the data or the config name its images.
    drawn_fraction: float
    # The rows that DomainBed's permutation parted from their group or their copies. They are not used.
    parted: np.ndarray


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
            raise error
        found += own
    return found


def split_rows(manifest: Manifest, config: DataConfig, seed: int, digests: np.ndarray, usable: np.ndarray) -> Split:
    """Nothing about a held-out domain affects how the sources are split."""
    rows = manifest.rows.assign(digest=pd.factorize(digests)[0])
    rows.loc[digests == b"", "digest"] = -1
    held_out = rows["domain"].isin(named_domains(config.target, manifest, "data.target")).to_numpy()
    validators = rows["domain"].isin(named_domains(config.validation_domains, manifest, "data.validation_domains"))
    test = (rows["split"] == "test").to_numpy() & ~held_out
    source = ~held_out & ~test

    def out_part(part: np.ndarray) -> np.ndarray:
        chosen = np.zeros(len(rows), bool)
        if part.any():
            draw = _domainbed_out if config.split == "domainbed" else _stratified_out
            chosen[part] = draw(rows[part], manifest.domains, config.validation_fraction, seed)
        return chosen

    supplied = source & (rows["split"] == "validation").to_numpy()
    drawn_fraction, parted = 0.0, np.zeros(len(rows), bool)
    if validators.any():
        validation = source & validators.to_numpy()
    elif config.split == "auto" and supplied.any():
        # Among several sources, some may supply no split.
        validation = supplied | out_part(source & (rows["split"] == "").to_numpy())
    else:
        validation, drawn_fraction = out_part(source), config.validation_fraction
        # DomainBed's permutation knows nothing of groups or copies. Those that it parted are left out of validation.
        units = np.full(len(rows), -1)
        units[source] = tied_rows(rows[source])
        parted = validation & np.isin(units, units[source & ~validation])
        usable = usable & ~parted
    oracle = out_part(held_out)

    def by_domain(part: np.ndarray) -> dict[str, np.ndarray]:
        return {str(name): each.index.to_numpy() for name, each in rows[part & usable].groupby("domain")}

    train = by_domain(source & ~validation)
    require(
        train or not rows["split"].isin(["validation", "test"]).all(),
        "No images are left to train on: the supplied split has only validation and test images. Give data.path the "
        "training images too.",
    )
    require(train, f"No images are left to train on. The domains are {listing(manifest.domains)}; check data.target.")
    targets = by_domain(held_out & ~oracle if config.target_part == "in" else held_out)
    targets |= {f"{name}:test" if name in train else name: each for name, each in by_domain(test).items()}
    return Split(train, by_domain(validation), targets, by_domain(oracle), drawn_fraction, np.flatnonzero(parted))


def scored_parts(manifest: Manifest) -> dict[str, np.ndarray]:
    """The row numbers of each part of data that are only scored: its domains, parted by their split folders or shards.

    A part is called DOMAIN:FOLDER, or by one of the two names if the other adds nothing.
    """
    rows = manifest.rows
    one_folder = rows["split_folder"].nunique() == 1
    parts: dict[str, np.ndarray] = {}
    for (domain, folder), members in rows.groupby(["domain", "split_folder"]).indices.items():  # type: ignore[misc]
        named = split_name(folder)
        if not named:
            name = domain
        elif manifest.domains == (ONLY_DOMAIN,) or folded(named.rest) == folded(domain):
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


def _stratified_out(rows: pd.DataFrame, domains: tuple[str, ...], fraction: float, seed: int) -> np.ndarray:
    """Visits whole units in random order, and takes each that brings its (domain, class) cells nearer their share.

    scikit-learn's StratifiedGroupKFold has the same aim, but needs minutes for half a million rows.
    """
    units = tied_rows(rows)
    cells = rows.groupby(["domain", "label"]).ngroup().to_numpy()
    lots = np.zeros(len(rows))
    for name, members in rows.groupby("domain").indices.items():
        lots[members] = np.random.default_rng([seed, zlib.crc32(ascii(name).encode())]).random(len(members))
    parts = pd.DataFrame({"unit": units, "cell": cells}).value_counts(sort=False).reset_index(name="rows")
    first_rows = np.unique(units, return_index=True)[1]
    parts = parts.assign(lot=lots[first_rows][parts["unit"]]).sort_values(["lot", "unit"])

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
    positions = pd.Series(np.arange(len(rows)), rows.index)
    links = [
        (positions[known], positions[known].groupby(rows[column][known]).transform("first"))
        for column, known in (("group", rows["group"] != ""), ("digest", rows["digest"] >= 0))
    ]
    starts, ends = (np.concatenate([link[side] for link in links]) for side in (0, 1))
    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(len(rows), len(rows)))
    return csgraph.connected_components(graph, directed=False)[1]
