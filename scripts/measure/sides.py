"""Rivals, each in a process of its own, that are timed in turn."""

import contextlib
import importlib
import multiprocessing
import resource
import sys
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _serve(pipe: Connection, name: str, arguments: tuple[Any, ...]) -> None:
    module, _, kind = name.partition(":")
    side = getattr(importlib.import_module(f"measure.{module}"), kind)(*arguments)
    while request := pipe.recv():
        began = time.perf_counter()
        answer = getattr(side, request)()
        pipe.send((answer, time.perf_counter() - began))


class Side:
    """An object of the class `module:Class` in another process."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, name, arguments))
        self.process.start()
        theirs.close()

    def ask(self, method: str) -> tuple[Any, float]:
        """What a method returns, and its seconds."""
        self.pipe.send(method)
        return self.pipe.recv()


@contextlib.contextmanager
def running() -> Iterator[dict[str, Side]]:
    sides: dict[str, Side] = {}
    try:
        yield sides
    finally:
        for side in sides.values():
            with contextlib.suppress(OSError):
                side.pipe.send(None)
            side.process.join()


def alternate(sides: dict[str, Side], method: str, rounds: int, pause: float = 0) -> dict[str, np.ndarray]:
    """Each side's seconds in each round. `pause` lets the last side's background work end."""

    def timed(side: Side) -> float:
        time.sleep(pause)
        return side.ask(method)[1]

    seconds = np.array([[timed(side) for side in sides.values()] for _ in range(rounds)])
    return dict(zip(sides, seconds.T, strict=True))


def spread(values: np.ndarray) -> str:
    return f"{np.median(values):.4g} ({values.min():.4g} to {values.max():.4g})"


def markdown(rows: list[dict[str, Any]]) -> str:
    def line(cells: Iterable[Any]) -> str:
        texts = (f"{cell:.4g}" if isinstance(cell, float) else " ".join(str(cell).split()) for cell in cells)
        return "| " + " | ".join(text.replace("|", "/") for text in texts) + " |\n"

    return line(rows[0]) + line(["---"] * len(rows[0])) + "".join(line(row.values()) for row in rows)


def show(rows: list[dict[str, Any]]) -> None:
    print(markdown(rows), flush=True)
