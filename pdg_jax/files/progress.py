"""Progress of long work: a bar on a terminal, and a line now and then in a log that is piped."""

import logging
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Self, TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 20

Item = TypeVar("Item")


class Progress:
    """Work that ends within `SECONDS_BETWEEN_LINES` leaves nothing in a log."""

    def __init__(self, title: str, total: int | None = None, unit: str = "image") -> None:
        self.title, self.total, self.unit, self.done = title, total, unit, 0
        self.bar = tqdm(desc=title, total=total, unit=unit, leave=False, disable=None)
        self.started = self.logged = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def advance(self, count: int = 1) -> None:
        self.done += count
        self.bar.update(count)
        now = time.monotonic()
        if self.bar.disable and self.done and now - self.logged >= SECONDS_BETWEEN_LINES:
            self.logged = now
            if self.total:
                left = tqdm.format_interval((now - self.started) * (self.total - self.done) / self.done)
                log.info("%s: %s of %s %ss, %s left.", self.title, f"{self.done:,}", f"{self.total:,}", self.unit, left)
            else:
                log.info("%s: %s %ss so far.", self.title, f"{self.done:,}", self.unit)


def with_progress(items: Iterable[Item], title: str, total: int | None = None, unit: str = "image") -> Iterator[Item]:
    with Progress(title, len(items) if isinstance(items, Sized) else total, unit) as progress:
        for item in items:
            yield item
            progress.advance()
