"""SIGTERM and Ctrl-C as a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import jax
import numpy as np

from pdg_jax.devices.mesh import Layout


class StopRequest:
    def __init__(self, layout: Layout) -> None:
        self.signal, self.layout = 0, layout
        self._highest = jax.jit(lambda signals: signals.max(), out_shardings=layout.replicated)

    def receive(self, number: int, frame: object) -> None:
        """A second Ctrl-C does not wait."""
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    def vote(self) -> jax.Array:
        """The highest signal that any process has received, or 0. It is queued like a step, and waits for none."""
        return self._highest(self.layout.put_rows(np.full(len(self.layout.mesh.local_devices), self.signal, np.int32)))


@contextlib.contextmanager
def listening(layout: Layout) -> Iterator[StopRequest]:
    request = StopRequest(layout)
    # Python lets only the main thread handle signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
