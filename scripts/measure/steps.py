"""Training and inference speed, beside PyTorch's."""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from measure.sides import Side, alternate, running, show, spread
from measure.work import Work, architecture_of

TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}


def steps(flags: argparse.Namespace) -> None:
    architecture = architecture_of(flags.size, flags.image_size, flags.patch_size)
    overrides = dict(each.split("=", 1) for each in flags.set)
    for mode in flags.modes.split(","):
        for method in flags.methods.split(","):
            with tempfile.TemporaryDirectory() as folder:
                parts = (architecture, flags.batch, flags.precision, flags.steps, Path(folder))
                work = Work(method, mode == "training", *parts)
                show([{"work": f"{method} {mode}"} | row for row in _compare(work, overrides, flags)])


def _compare(work: Work, overrides: dict[str, Any], flags: argparse.Namespace) -> list[dict[str, Any]]:
    # PyTorch has no fastprompt; what that competes with is our own ERM.
    rivals: dict[str, tuple[Any, ...]] = {"pdg_jax": ("ours:Ours", work, overrides)}
    if work.method == "fastprompt":
        shared = {key: value for key, value in overrides.items() if not key.startswith("method.")}
        rivals["pdg_jax, erm"] = ("ours:Ours", dataclasses.replace(work, method="erm"), shared)
    else:
        rivals |= {
            f"PyTorch {mode}": ("peer:Peer", work, mode == "compiled") for mode in flags.peers.split(",") if mode
        }
    with running() as sides:
        if any("PyTorch" in name for name in rivals):
            # In a process apart, so that the copies count in no side's memory.
            with running() as once:
                once["weights"] = Side(*rivals["pdg_jax"])
                once["weights"].ask("share_weights")
        values, first = {}, {}
        for name, arguments in rivals.items():
            sides[name] = Side(*arguments)
            sides[name].ask("peak")
            values[name], seconds = zip(*(sides[name].ask("once") for _ in range(2)), strict=True)
            first[name] = seconds[0] - seconds[1]
            if "PyTorch" in name:
                # The second value follows an update, so it checks the gradients and the optimiser too.
                np.testing.assert_allclose(values[name], values["pdg_jax"], rtol=TOLERANCES[work.precision])
        timings = alternate(sides, "round", flags.rounds)
        rates = {name: work.batch * work.steps / seconds for name, seconds in timings.items()}
        peaks = {name: side.ask("peak")[0] for name, side in sides.items()}
        best = max(side.ask("product_rate")[0] for side in sides.values())
    return [
        {
            "side": name,
            "images/s": spread(rate),
            "ours over it, round by round": spread(rates["pdg_jax"] / rate),
            "peak GB": peaks[name],
            "compiling, s": round(max(first[name], 0)),
            f"share of {best / 1e9:.0f} GFLOP/s": f"{np.median(rate) * work.flops() / best:.0%}",
            "first two values": "{:.6f}, {:.6f}".format(*values[name]),
        }
        for name, rate in rates.items()
    ]
