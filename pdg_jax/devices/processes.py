"""Communication between the processes of a run, through the key-value store of JAX's coordinator.

A collective would time out while process 0 prepares images, and Python handles no signal during one. Every process
must make the same calls in the same order, from its main thread.
"""

import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src.distributed import global_state

from pdg_jax.errors import Interrupted, UserError, listing, require

# The interval for polling the store doubles from the shortest to the longest, in seconds.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.002, 0.25
# A network file system may take this many seconds to show a new file to another host.
SECONDS_TO_APPEAR = 15

_exchanges = itertools.count()
# The attribute that marks an error which has been sent to every process.
_SHARED = "known_to_all_processes"


def several() -> bool:
    """Whether this is one of several processes. In a single process, this does not initialise a JAX backend."""
    return jax.distributed.is_initialized() and jax.process_count() > 1


def store() -> Any:
    """The coordinator's key-value store. JAX has no public API for it, and Orbax reaches it in this way too."""
    return global_state.client


def gathered(value: Any) -> list[Any]:
    """Each process's JSON `value`, in the order of the processes. Waits for as long as the slowest takes."""
    if not several():
        return [value]
    messages = _wait_for_all(_post({"value": value}))
    for message in messages:
        if "signal" in message:
            raise _marked(Interrupted(message["error"], message["signal"]))
        if "error" in message:
            raise _marked((OSError if message["system"] else UserError)(message["error"]))
    return [message["value"] for message in messages]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """All processes leave at the same time, and a `UserError` or `OSError` in one is raised in all.

    Blocks may nest, and may call `gathered`. A process that waits in a collective receives no error, so nothing that
    fails in one process alone may come before a collective in the same block.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if several() and not hasattr(error, _SHARED):
            exchange = _post(_described(_marked(error)))
            # A bug or Ctrl-C ends the others too, but does not wait for them.
            if isinstance(error, UserError | OSError):
                _wait_for_all(exchange)
        raise
    gathered(None)


def require_shared_folder(folder: Path) -> None:
    """Raises in every process unless all see what process 0 writes in `folder`, which must exist on its host."""
    if not several():
        return
    first = jax.process_index() == 0
    probe = folder / gathered(f".shared-{secrets.token_hex(8)}")[0]
    try:
        with together():
            if first:
                probe.touch()
        unseen = gathered(None if _appears(probe) else f"process {jax.process_index()} on {socket.gethostname()}")
    finally:
        if first and probe.exists():
            probe.unlink()
    require(
        not any(unseen),
        f"{folder} is not on a disk that all hosts share: what process 0 writes there is not seen by "
        f"{listing(filter(None, unseen))}. Give every process the same --workdir, in a bucket or on a shared disk.",
    )


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not (found := os.path.exists(file)) and time.monotonic() < deadline:  # noqa: PTH110  Path raises if denied.
        time.sleep(LONGEST_PAUSE)
    return found


def _post(message: dict[str, Any]) -> int:
    text, exchange = json.dumps(message), next(_exchanges)
    store().key_value_set(f"pdg_jax/exchange/{exchange}/{jax.process_index()}", text)
    return exchange


def _wait_for_all(exchange: int) -> list[dict[str, Any]]:
    pause = SHORTEST_PAUSE
    while len(found := store().key_value_dir_get(f"pdg_jax/exchange/{exchange}/")) < jax.process_count():
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
    if exchange:
        # Every process has posted to this exchange, and so has finished reading the previous one.
        store().key_value_delete(f"pdg_jax/exchange/{exchange - 1}/{jax.process_index()}")
    by_process = {int(key.rpartition("/")[2]): json.loads(text) for key, text in found}
    return [by_process[index] for index in sorted(by_process)]


def _described(error: BaseException) -> dict[str, Any]:
    where = f"Process {jax.process_index()}, on {socket.gethostname()}"
    if isinstance(error, Interrupted):
        return {"error": str(error), "signal": int(error.signal)}
    if isinstance(error, KeyboardInterrupt):
        return {"error": f"{where}, was stopped. The same command resumes.", "signal": int(signal.SIGINT)}
    cause = str(error) if isinstance(error, UserError | OSError) else f"{type(error).__name__}: {error}"
    return {"error": f"{where}: {cause}", "system": isinstance(error, OSError)}


def _marked(error: BaseException) -> BaseException:
    setattr(error, _SHARED, True)
    return error
