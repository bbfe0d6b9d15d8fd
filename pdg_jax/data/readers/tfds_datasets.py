"""`tfds:NAME`: data sets that TensorFlow Datasets knows, unpacked once into a tree."""

import os
import urllib.parse
from pathlib import Path
from typing import Any

import pandas as pd
import tensorflow_datasets as tfds
from tensorflow_datasets.core import naming, read_only_builder, registered

from pdg_jax.data.cache import cached_tree
from pdg_jax.data.findings import Finding, Outcome
from pdg_jax.data.manifest import Manifest, ReaderLog
from pdg_jax.errors import UserError, listing
from pdg_jax.files.storage import cache_folder, fingerprint


def read_tfds(names: str) -> Manifest:
    """Names are comma-separated. The domain is the `domain` feature, else the config's name, else the split."""
    builders = [_builder(name.strip()) for name in names.split(",")]
    log = ReaderLog()
    rows = pd.concat([_unpacked(builder, len(builders) > 1, log) for builder in builders])
    return Manifest.create(rows, log=log)


def _builder(name: str) -> Any:
    """Looks on disk first. `tfds.builder` would ask the network for its list of data sets."""
    where = os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    try:
        dataset, options = naming.parse_builder_name_kwargs(name, data_dir=Path(where).expanduser())
        try:
            builder = read_only_builder.builder_from_files(str(dataset), **options)
        except registered.DatasetNotFoundError:
            builder = registered.imported_builder_cls(str(dataset))(file_format="array_record", **options)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except registered.DatasetNotFoundError as error:
        raise UserError(f"tfds:{name} is neither in the TFDS catalogue nor prepared in {where}.") from error
    except (ValueError, OSError, ImportError, AssertionError, tfds.download.DownloadError) as error:
        raise UserError(f"TFDS could not prepare tfds:{name}: {error}") from error
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        command = f"tfds build {name} --file_format=array_record"
        raise UserError(f"{builder.data_dir} can be read only with TensorFlow. Prepare it again: {command}")
    return builder


def _unpacked(builder: Any, by_config: bool, log: ReaderLog) -> pd.DataFrame:
    features = builder.info.features
    image, label = _feature(builder, "image", tfds.features.Image), _feature(builder, "label", tfds.features.ClassLabel)
    stored = sorted((each.name, each.stat().st_mtime_ns) for each in Path(builder.data_dir).iterdir())
    folder = cache_folder("catalogue") / fingerprint([str(builder.data_dir), stored])

    def unpack(root: Path) -> None:
        rows = []
        for split, source in builder.as_data_source(decoders={image: tfds.decode.SkipDecoding()}).items():
            for index in range(len(source)):
                example = source[index]
                if example[label] < 0:
                    continue
                path = f"{urllib.parse.quote(split, safe='')}/{index // 10_000}/{index}"
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_bytes(example[image])
                domain = _text(features, "domain", example) if "domain" in features else ""
                rows.append((path, _text(features, label, example), domain, split))
        pd.DataFrame(rows, columns=["path", "label", "domain", "part"]).to_csv(root / "rows.csv", index=False)

    table = pd.read_csv(cached_tree(folder, unpack) / "rows.csv", dtype=str, keep_default_na=False)
    domain = "the feature 'domain'"
    if "domain" not in features:
        domain = "its name" if by_config else "its split"
        table["domain"] = (builder.info.config_name or builder.name) if by_config else table["part"]
    log.say(f"In {builder.info.full_name}, the class is the feature {label!r}, and the domain is {domain}.")
    if ("domain" in features or by_config) and len(splits := sorted(table["part"].unique())) > 1:
        message = f"splits of {builder.info.full_name} are pooled: {listing(splits)}."
        advice = "Score on a held-out domain, since this set's own test images may be trained on."
        note = "splits of a TFDS set are pooled, so its own test images may be trained on."
        log.count("splits_pooled", splits, message, advice, Outcome.FACT, note)
    if unlabelled := builder.info.splits.total_num_examples - len(table):
        message = f"{unlabelled:,} image(s) of {builder.info.full_name} have no label, and are left out."
        log.findings.append(Finding("labels_dropped", 1, message, "Its owner withholds them.", note=message))
    return table.assign(file=f"{folder}{os.sep}" + table["path"], path=f"{builder.info.full_name}/" + table["path"])


def _feature(builder: Any, usual: str, kind: type) -> str:
    names = [name for name, feature in builder.info.features.items() if isinstance(feature, kind)]
    if usual not in names and len(names) != 1:
        raise UserError(f"tfds:{builder.name} needs one {kind.__name__} feature, or {usual!r}, not: {listing(names)}")
    return usual if usual in names else names[0]


def _text(features: Any, name: str, example: dict[str, Any]) -> str:
    value = example[name]
    if isinstance(features[name], tfds.features.ClassLabel):
        return features[name].int2str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)
