"""From `data.path` and `data.sources` to a `Source`, whatever they point at."""

import collections
import dataclasses
import difflib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pdg_jax.config import DataConfig, SourceConfig
from pdg_jax.data.findings import Outcome
from pdg_jax.data.manifest import ONLY_DOMAIN, Manifest, ReaderLog, infers_roles, normalise_name
from pdg_jax.data.readers import parquet
from pdg_jax.data.readers.benchmarks import BENCHMARKS, PARQUET_COPIES
from pdg_jax.data.readers.finder import TABLES, mirror
from pdg_jax.data.readers.folders import Contents
from pdg_jax.data.readers.imagefolder import ImageFolder
from pdg_jax.data.readers.labels import relabelled
from pdg_jax.data.readers.metadata import is_metadata
from pdg_jax.data.readers.source import ImageFile, SingleImage, Source, TableSource, TreeSource
from pdg_jax.data.readers.synthetic import shapes_folder, traps_folder
from pdg_jax.data.readers.walking import all_files
from pdg_jax.errors import BucketError, UserError, listing, require, unknown
from pdg_jax.labels import MultiLabelSpace
from pdg_jax.urls import as_urls, bucket_url

SCHEMES = ("tfds:", "synthetic:")


def anchored(config: DataConfig) -> DataConfig:
    """Returns the config with an absolute path."""
    if url := bucket_url(config.path):
        return dataclasses.replace(config, path=url)
    relative = [each for each in config.sources if not _is_absolute(each.path)]
    if not (config.path or relative) or config.path.startswith(SCHEMES):
        return config
    return dataclasses.replace(config, path=os.path.abspath(Path(config.path).expanduser()))  # noqa: PTH100 - no '..'


def _is_absolute(path: str) -> bool:
    return path.startswith((*SCHEMES, "/", "~")) or bool(bucket_url(path))


def open_source(config: DataConfig) -> Source:
    """The only place that tells the kinds of data apart."""
    if config.sources:
        return _LabelledSource(config, _read_sources)
    require(config.path, "Say where the images are: --config.data.path=FOLDER_OR_TABLE")
    if config.path.startswith(SCHEMES):
        return _LabelledSource(config, _read_named)
    path = existing(config.path)
    # A download from the hub has its shards in one of these places, so a benchmark's images need no walk.
    top = (str(file) for folder in (path, path / "data") for file in folder.glob("*.parquet"))
    if config.benchmark and path.is_dir() and not any(map(parquet.is_shard, top)):
        return _Benchmark(config, path)
    source = _open_files(config, path)
    if config.benchmark in PARQUET_COPIES and isinstance(source, TableSource) and source.shards:
        return _Benchmark(config, path, source)
    return source


def read_manifest(config: DataConfig) -> Manifest:
    return open_source(config).manifest()


def _open_files(config: DataConfig, path: Path) -> Source:
    if path.is_dir():
        # `Contents` holds every name, so it is made only if needed. A tree of any size can then be streamed.
        tables = [file for file in all_files(path) if file.lower().endswith((*parquet.SUFFIXES, ".csv", ".jsonl"))]
        if any(map(parquet.is_parquet, tables)) and (contents := Contents.of(path)).are_shards:
            return TableSource(config, path, contents.parquet, contents.images)
        uses_metadata = infers_roles(config) and not config.levels
        if metadata := [file for file in tables if uses_metadata and is_metadata(file, config)]:
            return ImageFolder(config, path, metadata=metadata)
        return TreeSource(config, path)
    if path.suffix.lower() in TABLES:
        return TableSource(config, path, [str(path)] if parquet.is_parquet(path.name) else [])
    return SingleImage(config, path)


@dataclass(frozen=True)
class _LabelledSource(Source):
    reader: Callable[[DataConfig], Manifest]

    def read(self) -> Manifest:
        return self.reader(self.config)


@dataclass(frozen=True)
class _Benchmark(Source):
    """Its layout gives the labels. To `predict`, its files are like any others."""

    path: Path
    parquet_copy: TableSource | None = None

    def read(self) -> Manifest:
        config, name = self.config, self.config.benchmark
        if self.parquet_copy:
            return relabelled(PARQUET_COPIES[name](self.parquet_copy.with_keys(label_map=())), config)
        if name not in BENCHMARKS:
            raise unknown("data.benchmark", name, BENCHMARKS)
        manifest = BENCHMARKS[name](self.path, config)
        sentence = f"{self.path} is read as the benchmark {name}, whose layout docs/benchmarks.md describes."
        return relabelled(dataclasses.replace(manifest, reading=(as_urls(sentence), *manifest.reading)), config)

    def files(self) -> Iterator[ImageFile]:
        return _open_files(self.config, self.path).files()

    def groups(self, log: ReaderLog) -> pd.DataFrame:
        return _open_files(self.config, self.path).groups(log)


def _read_named(config: DataConfig) -> Manifest:
    scheme, _, name = config.path.partition(":")
    if scheme == "synthetic":
        is_traps = name.partition(":")[0] == "traps"
        folder = traps_folder(name, config.trap_bias, config.trap_repeat) if is_traps else shapes_folder(name)
        return TreeSource(config, folder).read()
    from pdg_jax.data.readers.tfds_datasets import read_tfds

    return relabelled(read_tfds(name), config)


def _read_sources(config: DataConfig) -> Manifest:
    """Each source is a domain. `data.path`, if it is given, is the folder that their paths start from."""
    require(not config.benchmark, "A benchmark has its own sources. Give data.benchmark or data.sources, not both.")
    if not bucket_url(config.path) and (config.path.startswith(SCHEMES) or not existing(config.path).is_dir()):
        meaning = "With data.sources, data.path is the folder that their paths start from"
        raise UserError(f"{meaning}, which {config.path} is not. Set data.path='', or list it as another source.")
    manifests, own_domains, log = [], collections.defaultdict[str, set[str]](set), ReaderLog()
    for source in config.sources:
        try:
            manifest = _read_source(source, config)
        except BucketError:
            raise
        except UserError as error:
            log.refuse(f"In the source {source.name!r}, whose own keys replace data.*: {error}")
            continue
        where = f" The entry {source.name!r} of data.sources takes such keys for itself."
        findings = [
            dataclasses.replace(each, advice=each.advice + where) if each.outcome == Outcome.QUESTION else each
            for each in manifest.findings
            if not (source.part and each.kind == "unread_split_column")
        ]
        log.extend(dataclasses.replace(manifest, findings=tuple(findings)), f"{source.name}: ")
        manifests.append(manifest)
        if manifest.domains != (ONLY_DOMAIN,):
            own_domains[normalise_name(source.name)].update(map(normalise_name, manifest.domains))
    log.stop_if_refused()
    if config.multilabel:
        require(all(each.kind == "multilabel" for each in manifests), "With data.multilabel, each source is a table.")
        # In reverse, so that the first source's spelling stands.
        spelling = {normalise_name(name): name for each in reversed(manifests) for name in each.classes}
        log.labels = tuple(dict.fromkeys(spelling[normalise_name(name)] for each in manifests for name in each.classes))
        manifests = [each.in_space(MultiLabelSpace(log.labels)) for each in manifests]
    parts, owners = [], collections.defaultdict[str, set[str]](set)
    for source, manifest in zip(config.sources, manifests, strict=True):
        rows, prefix = manifest.rows, f"{source.name.strip()}/"
        for name in rows["group"].unique():
            owners[name].add(normalise_name(source.name))
        path = (prefix + rows["path"]).where(rows["path"] != rows["file"].map(as_urls), rows["path"])
        domain = prefix + rows["domain"] if len(own_domains[normalise_name(source.name)]) > 1 else source.name
        group = (prefix + rows["group"]).where(rows["group"] != "", "")
        parts.append(rows.assign(path=path, domain=domain, group=group, split=source.part or rows["split"]))
        part = f", and all of it is the split {source.part}" if source.part else ""
        log.say(f"{source.name}: Its images are the domain {listing(sorted(parts[-1]['domain'].unique()))}{part}.")
    if shared := sorted(group for group, names in owners.items() if group and len(names) > 1):
        log.say(f"Groups belong to their source, so these names stand for different ones in each: {listing(shared)}.")
    rows = pd.concat(parts, ignore_index=True)
    # Two tables of one source may number their images alike.
    rows["path"] = rows["path"].where(~rows["path"].duplicated(keep=False), rows["file"])
    names = tuple(dict.fromkeys(source.name.strip() for source in config.sources))
    return dataclasses.replace(Manifest.create(rows, log=log), sources=names)


def _read_source(source: SourceConfig, config: DataConfig) -> Manifest:
    """The source's own label map comes first, and then the one that all share."""
    own = {key: value for key, value in vars(source).items() if value is not None and key not in ("name", "part")}
    own |= {"path": _source_path(source, config), "label_map": source.label_map or config.label_map, "sources": ()}
    alone = dataclasses.replace(config, target="", validation_domains="", **own)
    manifest = open_source(alone).read()
    if config.multilabel:
        return manifest
    return relabelled(manifest, dataclasses.replace(alone, label_map=config.label_map if source.label_map else ()))


def _source_path(source: SourceConfig, config: DataConfig) -> str:
    if source.path.startswith(SCHEMES) or bucket_url(source.path):
        return source.path
    if bucket_url(config.path) and not _is_absolute(source.path):
        return f"{config.path}/{source.path}"
    return str(Path(config.path).expanduser() / Path(source.path).expanduser())


def existing(name: str) -> Path:
    if url := bucket_url(name):
        path = mirror(url)
        require(path.exists(), f"{url} does not exist.")
        return path
    path = Path(name).expanduser().absolute()
    if path.exists():
        return path
    parent = next(each for each in path.parents if each.exists())
    missing = path.relative_to(parent).parts[0]
    near = difflib.get_close_matches(missing, [each.name for each in parent.glob("*")], 1)
    raise UserError(f"{name} does not exist." + (f" Did you mean {parent / near[0]}?" if near else ""))
