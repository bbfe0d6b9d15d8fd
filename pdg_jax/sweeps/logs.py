"""Each run's output, and the cause of its last failure, under the sweep's `logs/` on a disk or in a bucket."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pdg_jax.errors import BucketError
from pdg_jax.files import buckets
from pdg_jax.urls import bucket_url

# An object cannot be appended to, so a log that has grown is uploaded in full, this often.
SENDING_SECONDS = 60.0


def place_of(workdir: str | Path, extension: str = "log") -> str:
    sweep, name = os.path.split(workdir)
    return f"{sweep or '.'}/logs/{name}.{extension}"


def failure_of(run: Path) -> str:
    """Why the run's last attempt failed, or nothing if it did not. `run` is on a disk, or in a copy of a bucket."""
    marker = Path(place_of(run, "failed"))
    return marker.read_text(encoding="utf-8") if marker.exists() else ""


def note_failure(workdir: str, cause: str) -> None:
    marker = place_of(workdir, "failed")
    if bucket_url(marker):
        buckets.write(marker, cause.encode())
    else:
        Path(marker).parent.mkdir(exist_ok=True)
        Path(marker).write_text(cause, encoding="utf-8")


@contextlib.contextmanager
def new_attempt(workdir: str) -> Iterator[IO[bytes]]:
    """Forgets the last failure, and yields a file that adds to the run's log."""
    log, marker = place_of(workdir), place_of(workdir, "failed")
    if bucket_url(log):
        buckets.delete(marker)
        with _appending_in_bucket(log) as output:
            yield output
    else:
        Path(marker).unlink(missing_ok=True)
        Path(log).parent.mkdir(exist_ok=True)
        with Path(log).open("a+b") as output:
            yield output


def written(output: IO[bytes], start: int = 0) -> bytes:
    """Reads without moving the position, which the run's process shares."""
    return os.pread(output.fileno(), os.fstat(output.fileno()).st_size - start, start)


@contextlib.contextmanager
def _appending_in_bucket(url: str) -> Iterator[IO[bytes]]:
    earlier, ended = b"", threading.Event()
    with contextlib.suppress(FileNotFoundError):
        earlier = buckets.read(url)

    def keep_sending(output: IO[bytes]) -> None:
        sent = b""
        while not ended.wait(SENDING_SECONDS):
            if (text := written(output)) != sent:
                # The final upload reports a bucket that stays down.
                with contextlib.suppress(BucketError):
                    buckets.write(url, earlier + text, retry=False)
                    sent = text

    with tempfile.TemporaryFile() as output:
        sending = threading.Thread(target=keep_sending, args=(output,), daemon=True)
        sending.start()
        try:
            yield output
        finally:
            ended.set()
            sending.join()
            buckets.write(url, earlier + written(output))
