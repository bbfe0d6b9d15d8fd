"""A lock on a folder of a bucket: an object that its holder rewrites every few seconds.

Each holder has a number, and creates `.holders/NUMBER` by a write that fails if the object exists. The highest number
holds the folder. Another process watches that object, and takes the next number only once it has stopped changing.
"""

import contextlib
import json
import logging
import os
import platform
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

from pdg_jax.errors import UserError
from pdg_jax.files import buckets

log = logging.getLogger(__name__)

FOLDER = ".holders"
RENEWAL_SECONDS = 10.0
# A holder that has missed this many renewals is dead.
MISSED = 3
# A renewal that looks older than this needs no watching, however wrong the two machines' clocks.
STALE_SECONDS = 600


class Lease:
    def __init__(self, url: str, number: int) -> None:
        self.url, self.number, self.token = url, number, secrets.token_hex(8)
        self.entry = f"{url}/{FOLDER}/{number}"
        self.confirmed = time.time()

    def note(self, released: bool = False) -> bytes:
        holder = f"process {os.getpid()} on {platform.node()}"
        return json.dumps({"holder": holder, "token": self.token, "time": time.time(), "released": released}).encode()

    def confirm(self) -> None:
        """Call it before writing: a holder that was cut off from the bucket may have lost the lease."""
        if max(_numbers(self.url), default=self.number) != self.number:
            raise UserError(f"Another command took over {self.url} while this one could not reach it, so it stops.")
        self.confirmed = time.time()

    def guard(self, url: str) -> None:
        """A write that was delayed by an outage or a frozen machine must not overwrite the next holder's files."""
        if url != self.entry and time.time() - self.confirmed > RENEWAL_SECONDS:
            self.confirm()


@contextlib.contextmanager
def leasing(url: str, argument: str) -> Iterator[Lease]:
    lease, ended = _acquire(url, argument), threading.Event()

    def renew() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            # The next checkpoint reports a bucket that stays down.
            with contextlib.suppress(UserError):
                buckets.write(lease.entry, lease.note(), retry=False)

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    buckets.guards[url] = lease.guard
    try:
        yield lease
    finally:
        del buckets.guards[url]
        ended.set()
        renewing.join(RENEWAL_SECONDS)
        with contextlib.suppress(UserError):
            # A later number stays, so that an earlier holder which wakes up still finds that it was replaced.
            if lease.number:
                buckets.write(lease.entry, lease.note(released=True), retry=False)
            else:
                buckets.delete(lease.entry, retry=False)


def _acquire(url: str, argument: str) -> Lease:
    while True:
        numbers = _numbers(url)
        if numbers and (holder := _active_holder(url, max(numbers))):
            raise UserError(f"{url} is in use by {holder}. Stop that, or choose another {argument}.")
        lease = Lease(url, max(numbers, default=-1) + 1)
        # A retried write may find the object that its first try made, so the token decides who holds it.
        with contextlib.suppress(FileExistsError):
            buckets.write(lease.entry, lease.note(), only_if_new=True)
        if _note(url, lease.number).get("token") == lease.token and max(_numbers(url)) == lease.number:
            for number in numbers:
                buckets.delete(f"{url}/{FOLDER}/{number}")
            return lease


def _active_holder(url: str, number: int) -> str | None:
    first, began = _note(url, number), time.monotonic()
    if not _is_recent(first, STALE_SECONDS):
        return None
    wait = MISSED * RENEWAL_SECONDS
    log.info("%s was held by %s. Waiting up to %.0f s to see whether it still is.", url, first["holder"], wait)
    while time.monotonic() - began < wait:
        time.sleep(RENEWAL_SECONDS / 5)
        if (now := _note(url, number)) != first:
            if now and not now["released"]:
                return now["holder"]
            # It was released, and another holder may have replaced it.
            highest = max(_numbers(url), default=number)
            return _active_holder(url, highest) if highest > number else None
    return None


def is_leased(url: str) -> bool:
    """A quick check that trusts the clocks, and may still count a holder that has just died."""
    numbers = _numbers(url)
    return bool(numbers) and _is_recent(_note(url, max(numbers)), 2 * MISSED * RENEWAL_SECONDS)


def _is_recent(note: dict[str, Any], seconds: float) -> bool:
    return bool(note) and not note["released"] and time.time() - note["time"] < seconds


def _numbers(url: str) -> list[int]:
    return [int(name) for name in buckets.objects(f"{url}/{FOLDER}") if name.isdecimal()]


def _note(url: str, number: int) -> dict[str, Any]:
    try:
        return json.loads(buckets.read(f"{url}/{FOLDER}/{number}"))
    except FileNotFoundError:
        return {}
