"""SIGTERM or Ctrl-C to any process stops all the processes of a run.

Between `defer` and `stop_deferring` the run has work to save. Its processes then count the points at which they could
stop, and agree on the first that none has passed. At any other time, a stop raises an exception wherever the run is.

Python handles no signal during a compilation or a collective, so a thread watches for signals too. It tells the other
processes through the coordinator's key-value store, which does not slow the training step.
"""

import contextlib
import contextvars
import itertools
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from jax._src.distributed import global_state

from pdg_jax.devices.processes import store
from pdg_jax.errors import STOPPED, Interrupted

STOPS = (signal.SIGINT, signal.SIGTERM)
# Polling intervals: for another process's signal, and while the processes agree on where to stop.
POLL_SECONDS, AGREEING_SECONDS = 0.25, 0.02
# A process with nothing to save gets this long to unwind, and then exits by force.
UNWINDING_SECONDS = 5.0
# The other processes abort if the coordinator exits before them, so it waits this long.
COORDINATOR_SECONDS = 1.0

_runs = itertools.count()


class PassAbandoned(Exception):
    """Every process leaves a pass over images at the same batch, so that the run can save and stop."""


class _Unwinding(SystemExit):
    """A `SystemExit`, because neither `except Exception` nor an event loop swallows that."""


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._received = self._raised = self._deferring = False
        self._joined, self._ended = threading.Event(), threading.Event()
        # With several processes, the prefix of this run's keys in the store.
        self._prefix: str | None = None
        # Keeps the run from passing a point while the processes choose one.
        self._lock = threading.Lock()
        self._points_passed = 0
        # Choosing sets one of these: the point at which to save, or the time by which to have unwound.
        self._last_point: int | None = None
        self._deadline: float | None = None

    def defer(self) -> None:
        """From now on the run stops only where it asks whether a stop is `due`."""
        self._deferring = True

    def due(self) -> bool:
        """Whether to save and stop here. While deferring, all processes must ask at the same points."""
        if not self._deferring:
            return False
        with self._lock:
            if self.signal:
                self._choose()
            self._points_passed += 1
            return self._last_point is not None and self._points_passed >= self._last_point

    def stop_deferring(self) -> bool:
        """Call this once all is saved. Returns whether a signal arrived meanwhile, which the caller must then raise."""
        with self._lock:
            self._deferring = False
            if self.signal:
                self._deferring = True
                self._choose()
        if self._deadline is not None:
            raise _Unwinding
        return self._last_point is not None

    def _receive(self, number: int, frame: object) -> None:
        at_once = self._received or not (self._deferring or _one_of_several())
        if number == signal.SIGINT and at_once:
            raise KeyboardInterrupt
        self._received, self.signal = True, self.signal or number
        if self._raised or self._last_point is not None or self._ended.is_set() or not self._joined.is_set():
            return
        if not self._deferring or self._deadline is not None:
            self._raised = True
            raise _Unwinding

    def _watch(self, wakeup: int, can_interrupt: bool) -> None:
        while not self._ended.is_set() and not self._must_act():
            if select.select([wakeup], [], [], POLL_SECONDS)[0] and (number := os.read(wakeup, 1)[0]) in STOPS:
                self.signal = self.signal or number
            if not self.signal and (messages := self._read("chosen")):
                self.signal = messages[0]["signal"]
        if not self._joined.wait(UNWINDING_SECONDS):
            self._exit()
        if self._ended.is_set():
            return
        with self._lock:
            self._choose()
        if self._deadline is None:
            return
        if can_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        if not self._ended.wait(UNWINDING_SECONDS):
            self._exit()

    def _must_act(self) -> bool:
        """Ctrl-C never ends a single process by force: it may be a notebook's kernel."""
        return self.signal == signal.SIGTERM or bool(self.signal and _one_of_several())

    def _choose(self) -> None:
        """Agrees on where to stop. The processes save only if all are deferring; otherwise at most one step is lost."""
        if self._last_point is not None or self._deadline is not None:
            return
        own = self._points_passed + 1 if self._deferring and not self._raised else None
        self._write("chosen", {"signal": self.signal, "point": own})
        points: list[Any] = [own]
        while self._prefix and None not in points and len(points) < global_state.num_processes:
            if self._ended.wait(AGREEING_SECONDS):
                return
            points = [each["point"] for each in self._read("chosen")]
        if None in points:
            self._deadline = time.monotonic() + UNWINDING_SECONDS
        else:
            self._last_point = max(points)

    def _exit(self) -> NoReturn:
        """Skips Python's shutdown, in which JAX would wait for collectives that another process will never join."""
        try:
            print(STOPPED, file=sys.stderr, flush=True)
            sys.stdout.flush()
            self._write("left", True)
            deadline = (self._deadline or 0) + COORDINATOR_SECONDS
            while self._prefix and len(self._read("left")) < global_state.num_processes and time.monotonic() < deadline:
                time.sleep(AGREEING_SECONDS)
            if self._prefix and global_state.process_id == 0:
                time.sleep(COORDINATOR_SECONDS)
        finally:
            os._exit(128 + self.signal)

    def _write(self, topic: str, message: Any) -> None:
        if self._prefix:
            key = f"{self._prefix}/{topic}/{global_state.process_id}"
            store().key_value_set(key, json.dumps(message), allow_overwrite=True)

    def _read(self, topic: str) -> list[Any]:
        found = store().key_value_dir_get(f"{self._prefix}/{topic}/") if self._prefix else []
        return [json.loads(text) for _, text in found]

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        # Python lets only the main thread handle signals. A run in another thread still polls other processes.
        in_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as stack:
            reading, writing = os.pipe()
            stack.callback(os.close, reading)
            stack.callback(os.close, writing)
            if in_main:
                os.set_blocking(writing, False)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing, warn_on_full_buffer=False))
                for number in STOPS:
                    stack.callback(signal.signal, number, signal.signal(number, self._receive) or signal.SIG_DFL)
            watcher = threading.Thread(target=self._watch, args=(reading, in_main), name="signals", daemon=True)
            watcher.start()
            try:
                yield
            finally:
                self._ended.set()
                self._joined.set()
                os.write(writing, b"\0")
                watcher.join()
                if self._raised or self._deadline is not None:
                    self._end_unwound()

    def _end_unwound(self) -> NoReturn:
        """Ends the run. This replaces any error raised while unwinding, such as that of an abandoned collective."""
        if not self._prefix:
            raise Interrupted(STOPPED, self.signal) from None
        self._choose()
        self._exit()

    def _join(self, join_cluster: Callable[[], None]) -> None:
        join_cluster()
        if _one_of_several():
            self._prefix = f"pdg_jax/stop/{next(_runs)}"
        self._joined.set()


_current: contextvars.ContextVar[StopRequest] = contextvars.ContextVar("stop_request")


@contextlib.contextmanager
def stoppable(join_cluster: Callable[[], None]) -> Iterator[None]:
    """Wraps a run. It calls `join_cluster` itself, since a signal during that call must wait to tell the others.

    A stop with nothing to save raises `Interrupted` in a single process, and makes each of several processes exit.
    """
    request = StopRequest()
    token = _current.set(request)
    try:
        with request._listening():
            request._join(join_cluster)
            yield
    finally:
        _current.reset(token)


def stop_request() -> StopRequest:
    """The stop request of the run in this thread. Outside a run, one that is never due."""
    return _current.get(None) or StopRequest()


def _one_of_several() -> bool:
    """Unlike `processes.several`, it never starts a backend, which would wait for the other processes."""
    return global_state.num_processes > 1
