"""Encoded images in a TFDS data set of ArrayRecord files, with no TensorFlow and no network."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from pdg_jax.data.cache import INVENTORY
from pdg_jax.data.images.decoding import decode
from pdg_jax.errors import UserError, brief

DATASET = "prepared_images/1.0.0"
# TFDS holds a shard in memory while it writes, and a reader keeps each shard's file open.
SHARD_ROWS, MAX_SHARDS = 512, 256


@dataclass(frozen=True)
class Records:
    """A record for each row of a manifest. Pickles to a loader process, which opens the files itself."""

    folder: Path

    @classmethod
    def open(cls, folder: Path) -> "Records":
        """Reads one record now. TFDS imports its parts on first use, and two threads that do so can deadlock."""
        records = cls(folder)
        records._encoded(0)
        return records

    def image(self, row: int) -> Image.Image:
        return decode(self._encoded(int(row)))

    def _encoded(self, row: int) -> bytes:
        try:
            return _reader(self.folder)(row)
        except (RuntimeError, OSError) as error:  # ArrayRecord checks each chunk's hash as it reads.
            # Without its inventory, the folder is prepared again.
            (self.folder / INVENTORY).unlink(missing_ok=True)
            fix = "Run the same command again, which rebuilds the cache."
            raise UserError(f"The cached images in {self.folder} cannot be read: {brief(error)}\n{fix}") from error


@functools.lru_cache(maxsize=2)
def _reader(folder: Path) -> Callable[[int], bytes]:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    # The protocol buffer already holds the bytes; TFDS's parsing of it would cost a tenth of a JPEG's decoding.
    unparsed = tfds.decode.DeserializeMethod.RAW_BYTES
    source = tfds.builder_from_directory(folder / DATASET).as_data_source("images", deserialize_method=unparsed)
    return lambda row: tf_example_pb2.Example.FromString(source[row]).features.feature["image"].bytes_list.value[0]


def write_records(folder: Path, encoded: Iterator[bytes], count: int) -> None:
    """Raises `OSError` if they cannot be written."""
    import tensorflow_datasets as tfds

    # These records may take the place of damaged ones that are still open.
    _reader.cache_clear()
    rows = max(SHARD_ROWS, math.ceil(count / MAX_SHARDS))

    def shard() -> Iterator[tuple[int, dict[str, bytes]]]:
        return ((index, {"image": image}) for index, image in enumerate(itertools.islice(encoded, rows)))

    # Unlike GeneratorBasedBuilder, this one keeps the order, and never needs TensorFlow to shuffle.
    class PreparedImages(tfds.core.dataset_builder.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            features = tfds.features.FeaturesDict({"image": tfds.features.Image()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _shard_iterators_per_split(self, dl_manager: Any) -> Any:
            return {"images": [shard] * math.ceil(count / rows)}

    # TFDS would print that it is "Downloading".
    with contextlib.redirect_stdout(None):
        builder = PreparedImages(data_dir=folder, file_format="array_record")
        try:
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        except RuntimeError as error:  # ArrayRecord's error for a write that failed.
            raise OSError(brief(error)) from error
