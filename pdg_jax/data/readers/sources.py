"""From `data.path` and `data.sources` to a manifest, whatever they point at."""

import collections
import dataclasses
import difflib
import os
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig, SourceConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import ONLY_DOMAIN, Account, Manifest, as_asked, folded
from pdg_jax.data.readers import parquet
from pdg_jax.data.readers.benchmarks import BENCHMARKS, PARQUET_COPIES
from pdg_jax.data.readers.drawn_traps import traps_folder
from pdg_jax.data.readers.folders import Contents, tree_rows
from pdg_jax.data.readers.labels import mapped
from pdg_jax.data.readers.outlines import TABLES, outline
from pdg_jax.data.readers.sheets import NoHeader, keys_for
from pdg_jax.data.readers.synthetic import shapes_folder
from pdg_jax.data.readers.tables import open_table, table_rows
from pdg_jax.data.readers.walking import printable
from pdg_jax.errors import BucketError, UserError, as_urls, bucket_url, listing, require, unknown

SCHEMES = ("tfds:", "synthetic:")


def anchored(config: DataConfig) -> DataConfig:
    """With a path that means the same from any working folder."""
    if url := bucket_url(config.path):
        return dataclasses.replace(config, path=url)
    relative = [each for each in config.sources if not _is_absolute(each.path)]
    if not (config.path or relative) or config.path.startswith(SCHEMES):
        return config
    return dataclasses.replace(config, path=os.path.abspath(Path(config.path).expanduser()))  # noqa: PTH100 - no '..'


def _is_absolute(path: str) -> bool:
    return path.startswith((*SCHEMES, "/", "~")) or bool(bucket_url(path))


def read_manifest(config: DataConfig) -> Manifest:
    manifest = _read_sources(config) if config.sources else _read_path(config)
    manifest = dataclasses.replace(manifest, remarks=as_asked(manifest.remarks, config))
    return manifest.with_grades(config.classes) if config.classes else manifest


def _read_path(config: DataConfig) -> Manifest:
    require(config.path, "Say where the images are: --config.data.path=FOLDER_OR_TABLE")
    if config.path.startswith("tfds:"):
        from pdg_jax.data.readers.catalogue import read_catalogue

        return _relabelled(read_catalogue(config.path.removeprefix("tfds:")), config)
    synthetic = config.path.startswith("synthetic:")
    path = _drawn(config) if synthetic else existing(config.path)
    account = Account()
    if not path.is_dir():
        require(
            path.suffix.lower() in TABLES,
            f"{path} is neither a folder nor a table ({listing(TABLES, 12)}). Unpack an archive first.",
        )
        shards = [str(path)] if parquet.is_parquet(path.name) else []
    elif config.benchmark and not synthetic and not any(map(parquet.is_shard, _top_parquet(path))):
        return _relabelled(_read_benchmark(path, config), config)
    elif (contents := Contents.of(path)).are_shards:
        shards = contents.parquet
        account.new_rules.append("a folder of Parquet files is now read as a table")
    else:
        rows = tree_rows(contents, config, account)
        return _relabelled(Manifest.create(rows, account=account), config)
    if shards and config.benchmark in PARQUET_COPIES:
        unmapped = dataclasses.replace(config, label_map=())
        return _relabelled(PARQUET_COPIES[config.benchmark](path, shards, unmapped), config)
    try:
        table, finder = open_table(path, config, shards)
    except NoHeader as error:
        if not error.headings:
            raise
        account.refuse(str(error), f"The images are named by {keys_for('path', error.headings)}.")
        config = dataclasses.replace(config, path_column=error.headings[0])
        table, finder = open_table(path, config, shards)
    rows = table_rows(table, finder, config, account)
    if path.is_dir():
        account.remark(
            "files_ignored",
            map(printable, sorted(set(contents.images) - set(rows["file"]))),
            f"image file(s) under {path} are in none of its Parquet files, and are left out.",
            "To read a tree of images instead, give its own folder as data.path.",
            note="image file(s) beside the Parquet files are in none of them, and are left out.",
        )
    return Manifest.create(rows, account=account)


def _drawn(config: DataConfig) -> Path:
    name = config.path.removeprefix("synthetic:")
    if name.partition(":")[0] == "traps":
        return traps_folder(name, config.trap_bias, config.trap_repeat)
    return shapes_folder(name)


def _top_parquet(folder: Path) -> list[str]:
    """The Parquet files where a download from the hub has them, without a walk through a benchmark's images."""
    return [str(file) for each in (folder, folder / "data") for file in each.glob("*.parquet")]


def _read_benchmark(path: Path, config: DataConfig) -> Manifest:
    if config.benchmark not in BENCHMARKS:
        raise unknown("data.benchmark", config.benchmark, BENCHMARKS)
    manifest = BENCHMARKS[config.benchmark](path, config)
    sentence = f"{path} is read as the benchmark {config.benchmark}, whose layout docs/benchmarks.md describes."
    return dataclasses.replace(manifest, reading=(as_urls(sentence), *manifest.reading))


def _relabelled(manifest: Manifest, config: DataConfig) -> Manifest:
    """Applies the label map to data that are not a table. A table applies it earlier, to name rows by number."""
    if not config.label_map:
        return manifest
    account = Account()
    account.extend(manifest)
    rows = mapped(manifest.rows, config.label_map, config.path, manifest.rows["path"], account)
    if not rows["label"].equals(manifest.rows["label"]):
        account.new_rules.append("data.label_map now applies to folders, benchmarks and TFDS sets, not only to tables")
    return Manifest.create(rows, notes=manifest.notes, account=account)


def _read_sources(config: DataConfig) -> Manifest:
    """Each source is a domain. `data.path`, if it is given, is the folder that their paths start from."""
    require(not config.benchmark, "A benchmark has its own sources. Give data.benchmark or data.sources, not both.")
    require(
        bucket_url(config.path) or (not config.path.startswith(SCHEMES) and existing(config.path).is_dir()),
        f"With data.sources, data.path is the folder that their paths start from, which {config.path} is not. "
        "Set data.path='', or list it as another source.",
    )
    manifests, own_domains, account = [], collections.defaultdict[str, set[str]](set), Account()
    for source in config.sources:
        try:
            manifest = _read_source(source, config)
        except BucketError:
            raise
        except UserError as error:
            account.refuse(f"In the source {source.name!r}, whose own keys replace data.*: {error}")
            continue
        where = f" The entry {source.name!r} of data.sources takes such keys for itself."
        remarks = [
            dataclasses.replace(each, advice=each.advice + where) if each.outcome == Outcome.QUESTION else each
            for each in manifest.remarks
            if not (source.part and each.kind == "unread_split_column")
        ]
        account.extend(dataclasses.replace(manifest, remarks=tuple(remarks)), f"{source.name}: ")
        manifests.append(manifest)
        if manifest.domains != (ONLY_DOMAIN,):
            own_domains[folded(source.name)].update(map(folded, manifest.domains))
    account.stop_if_refused()
    parts, owners = [], list[pd.DataFrame]()
    for source, manifest in zip(config.sources, manifests, strict=True):
        rows, prefix = manifest.rows, f"{source.name.strip()}/"
        owners.append(pd.DataFrame({"source": folded(source.name), "group": rows["group"].unique()}))
        parts.append(
            rows.assign(
                path=(prefix + rows["path"]).where(rows["path"] != rows["file"].map(as_urls), rows["path"]),
                domain=prefix + rows["domain"] if len(own_domains[folded(source.name)]) > 1 else source.name,
                group=(prefix + rows["group"]).where(rows["group"] != "", ""),
                split=source.part or rows["split"],
            )
        )
        whole = f", and all of it is the split {source.part}" if source.part else ""
        account.say(f"{source.name}: Its images are the domain {listing(sorted(parts[-1]['domain'].unique()))}{whole}.")
    groups = pd.concat(owners).drop_duplicates()["group"]
    if shared := sorted(set(groups[groups.duplicated()]) - {""}):
        account.say(
            f"Groups belong to their source, so these names stand for different ones in each: {listing(shared)}."
        )
    rows = pd.concat(parts, ignore_index=True)
    # Two tables of one source may number their images alike.
    rows["path"] = rows["path"].where(~rows["path"].duplicated(keep=False), rows["file"])
    names = tuple(dict.fromkeys(source.name.strip() for source in config.sources))
    return dataclasses.replace(Manifest.create(rows, account=account), sources=names)


def _read_source(source: SourceConfig, config: DataConfig) -> Manifest:
    """The source's own label map comes first, and then the one that all share."""
    own = {key: value for key, value in vars(source).items() if value is not None and key not in ("name", "part")}
    own |= {"path": source_path(source, config), "label_map": source.label_map or config.label_map, "sources": ()}
    alone = dataclasses.replace(config, target="", validation_domains="", **own)
    manifest = _read_path(alone)
    return (
        _relabelled(manifest, dataclasses.replace(alone, label_map=config.label_map)) if source.label_map else manifest
    )


def source_path(source: SourceConfig, config: DataConfig) -> str:
    if source.path.startswith(SCHEMES) or bucket_url(source.path):
        return source.path
    if bucket_url(config.path) and not _is_absolute(source.path):
        return f"{config.path}/{source.path}"
    return str(Path(config.path).expanduser() / Path(source.path).expanduser())


def existing(name: str) -> Path:
    if url := bucket_url(name):
        path = outline(url)
        require(path.exists(), f"{url} does not exist.")
        return path
    path = Path(name).expanduser().absolute()
    if path.exists():
        return path
    parent = next(each for each in path.parents if each.exists())
    missing = path.relative_to(parent).parts[0]
    near = difflib.get_close_matches(missing, [each.name for each in parent.glob("*")], 1)
    raise UserError(f"{name} does not exist." + (f" Did you mean {parent / near[0]}?" if near else ""))
