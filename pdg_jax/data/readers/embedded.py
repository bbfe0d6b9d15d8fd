"""The bytes of a manifest's `file`, which is a path, a bucket's object, or an image stored inside a Parquet file.

The last kind is written `SHARD.parquet#COLUMN[ROW]`. Whatever opens a manifest's files does so through `read_bytes`,
and asks `file_on_disk` for the file whose size and times say whether the image has changed.
"""

import bisect
import functools
import itertools
import re
import threading
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pdg_jax.data.images import decoding
from pdg_jax.errors import brief
from pdg_jax.files import buckets
from pdg_jax.urls import url_of

ADDRESS = re.compile(r"(.+\.(?:parquet|pq))#(.+)\[(\d+)\]", re.IGNORECASE | re.DOTALL)

_lock = threading.Lock()


def file_on_disk(file: str) -> str:
    found = file.endswith("]") and ADDRESS.fullmatch(file)
    return found[1] if found else file


def read_bytes(file: str) -> bytes:
    """Raises `UnreadableImage`. Threads may share it, and should ask for a shard's rows roughly in order."""
    found = ADDRESS.fullmatch(file)
    if not found:
        if not (url := url_of(file)):
            return decoding.read(file)
        try:
            raw = buckets.read(url)
        except FileNotFoundError as error:
            raise decoding.UnreadableImage("cannot be opened (it is not in the bucket)") from error
        decoding.check_size(raw)
        return raw
    shard, column, row = Path(found[1]), found[2], int(found[3])
    try:
        status = shard.stat()
        version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        with _lock:
            starts = _opened(shard, version)[1]
            group = bisect.bisect_right(starts, row) - 1
            cell = _row_group(shard, version, column, group)[row - starts[group]].as_py()
    except (OSError, pa.ArrowException) as error:
        raise decoding.UnreadableImage(f"cannot be read from {shard.name} ({brief(error)})") from error
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def reading_threads(file: str) -> int:
    """How many threads keep the cores busy with files like this one, if that is more than one a core."""
    return buckets.AT_ONCE if url_of(file) and file_on_disk(file) == file else 0


@functools.lru_cache(maxsize=2)
def _opened(shard: Path, version: tuple[int, ...]) -> tuple[Any, list[int]]:
    """The file, and the first row of each of its row groups."""
    file = pq.ParquetFile(shard)
    sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
    return file, list(itertools.accumulate(sizes, initial=0))


# Two are kept, since threads straddle the end of one row group and the start of the next.
@functools.lru_cache(maxsize=2)
def _row_group(shard: Path, version: tuple[int, ...], column: str, group: int) -> Any:
    return _opened(shard, version)[0].read_row_group(group, [column], use_threads=False).column(0)
