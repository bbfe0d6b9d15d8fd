"""Checks that pdg_jax is right and fast on this machine's accelerator, and writes one Markdown table.

It needs no data and no network, and stops after 8 minutes. PyTorch and timm, if they are installed, are timed too.
With no accelerator it runs at a tiny size, which checks only the check. It exits with 1 if a row says FAIL.
"""

import argparse
import concurrent.futures
import importlib.metadata
import importlib.util
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from accelerator import correctness, speed
from accelerator.sizes import FULL, SMALL, TINY, Row, Size, aimed, required
from measure.ours import random_backbone
from measure.sides import markdown
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.devices.mesh import Layout
from pdg_jax.errors import brief
from pdg_jax.files.threads import cores
from pdg_jax.methods import METHODS

# A function and its arguments.
Job = tuple[Callable[..., Any], *tuple[Any, ...]]
MOST_WORKERS = 6


class Workers:
    """Runs jobs in other processes. This one never starts JAX, so it holds none of the GPU's memory."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.failures: list[Row] = []

    @property
    def left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def run(self, jobs: dict[str, Job], count: int = 1) -> dict[str, Any]:
        """The result of each job that ends well and in time. The others are added to `failures`."""
        results, crashed, context = {}, [], multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(count, context, _start_worker) as pool:
            for name, future in {name: pool.submit(*job) for name, job in jobs.items()}.items():
                try:
                    results[name] = future.result(self.left)
                    print(f"{name}: done", file=sys.stderr)
                except Exception as error:
                    if isinstance(error, concurrent.futures.BrokenExecutor) and len(jobs) > 1:
                        crashed.append(name)
                        continue
                    cause = f"{type(error).__name__}: {brief(error)}" if self.left else "out of time"
                    self.failures.append(required(name, cause, False))
            if not self.left:
                for child in multiprocessing.active_children():
                    child.kill()
        # A process that aborts takes the whole pool with it. Alone, only its own job fails.
        for name in crashed:
            results |= self.run({name: jobs[name]})
        return results


def _start_worker() -> None:
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    enable_compilation_cache()


def prepare(folder: Path) -> tuple[Size, str]:
    """Chooses the size by the devices, describes them, and writes the backbones and the images that the runs take."""
    size = TINY if jax.default_backend() == "cpu" else FULL
    random_backbone(SMALL).save(folder / "small")
    random_backbone(size.architecture).save(folder / "timed")
    speed.write_jpegs(folder / "jpegs", size.architecture.image_size)
    return size, Layout.create().describe()


def check_correctness(workers: Workers, size: Size, folder: Path, with_pytorch: bool) -> list[Row]:
    """Meanwhile, what will be timed is compiled into the caches, since compiling takes most of the time.

    The bare step is not: XLA chooses its kernels by timing them, which the other workers would disturb.
    """
    methods = size.methods or [name for name, kind in METHODS.items() if kind.takes_steps]
    checks: dict[str, Job] = {
        "Resuming and export": (correctness.resuming_and_export, folder),
        "Arithmetic": (correctness.arithmetic, size),
        **{f"Three steps of {method}": (correctness.method_steps, method) for method in methods},
    }
    count = max(min(cores() // 2, MOST_WORKERS), 1)
    early: dict[str, Job] = {}
    if with_pytorch:
        early["Compiling PyTorch's step"] = (speed.prepare_pytorch, size, folder)
    if count > 1:
        early["Compiling the run"] = (speed.whole_run, size, folder, 2)
        early |= {f"Compiling with {name}": (speed.compile_tuning, size, folder, name) for name in size.tunings}
    results = workers.run(early | checks, count)
    return [row for name in checks for row in results.get(name, [])]


def check_sweep(workers: Workers, folder: Path) -> Row:
    check = "A sweep, with JAX's default preallocation"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON_CLIENT")}
    try:
        command = correctness.sweep_command(folder)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=workers.left)
    except subprocess.TimeoutExpired:
        return required(check, "out of time", False)
    return required(check, done.stderr.strip()[-200:] if done.returncode else "finished", not done.returncode)


def check_speed(workers: Workers, size: Size, folder: Path, with_pytorch: bool) -> list[Row]:
    """The figures that matter most come first, in case time runs out."""
    jobs: dict[str, Job] = {"The step": (speed.bare_step, size, folder)}
    later: dict[str, Job] = {"The whole run": (speed.whole_run, size, folder, size.run_steps)}
    later |= {name: (speed.tuning, size, folder, name) for name in size.tunings}
    if with_pytorch:
        found = workers.run(jobs) | workers.run({"PyTorch's step": (speed.pytorch_step, size, folder)})
        found |= workers.run(later)
    else:
        found = workers.run(jobs | later)
    rows = [] if with_pytorch else [Row("PyTorch, compiled", "not measured: install torch and timm")]

    if ours := found.get("The step"):
        vit = size.architecture
        work = (
            f"{size.method} on {vit.depth} blocks of width {vit.width} at {vit.image_size} pixels, batch {size.batch}"
        )
        rows.append(Row(f"The step, {work}: images/s", f"{ours['rate']:.0f}"))
        rows.append(aimed("Its share of the device's matrix-product rate", ours["share"], 0.5))
    if ours and (peer := found.get("PyTorch's step")):
        agree = abs(ours["first_loss"] / peer["first_loss"] - 1) < correctness.MOST_ROUNDING
        losses = f"{ours['first_loss']:.4f}, {peer['first_loss']:.4f}"
        rows.append(required("The first loss: ours, PyTorch's", losses, agree))
        rows.append(
            aimed(f"Ours over compiled PyTorch's {peer['rate']:.0f} images/s", ours["rate"] / peer["rate"], 1.15)
        )
    if ours and (run := found.get("The whole run")):
        how = f"{run['rate']:.0f} images/s, and {run['seconds']:.0f} s in all"
        rows.append(aimed(f"A whole run from JPEG files ({how}) over the step", run["rate"] / ours["rate"], 0.9))
    return rows + [
        Row(f"The step on {size.tuning_depth} block(s), with {name}: images/s", f"{found[name]:.0f}")
        for name in size.tunings
        if name in found
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("accelerator-check.md"))
    parser.add_argument("--minutes", type=float, default=8, help="more, for a slower GPU or fewer cores")
    flags = parser.parse_args()
    began, workers = time.monotonic(), Workers(60 * flags.minutes)
    # The timings are for one GPU. To check several, list them in CUDA_VISIBLE_DEVICES.
    gpus = os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    # The workers share the GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.setdefault("PDG_JAX_CACHE", str(folder / "cache"))
        prepared = workers.run({"Starting JAX": (prepare, folder)})
        if not prepared:
            sys.exit(f"JAX could not start. {workers.failures[0].found}")
        size, devices = prepared["Starting JAX"]
        with_pytorch = "TPU" not in devices and all(map(importlib.util.find_spec, ("torch", "timm")))
        rows = check_correctness(workers, size, folder, with_pytorch)
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus.split(",")[0]
        rows += [check_sweep(workers, folder), *check_speed(workers, size, folder, with_pytorch), *workers.failures]

    libraries = ("pdg_jax", "jax", "flax", *(["torch"] if with_pytorch else []))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
    tiny = "; no accelerator, so the size is tiny and the speeds mean nothing" if size == TINY else ""
    machine = Row("The machine", f"{devices}, {cores()} cores, {versions}{tiny}")
    rows = [machine, *rows, Row("This check: minutes", f"{(time.monotonic() - began) / 60:.1f}")]
    table = markdown([row._asdict() for row in rows])
    flags.out.write_text(table, encoding="utf-8")
    print(f"{table}\nWrote {flags.out}.")
    sys.exit(any(row.verdict == "FAIL" for row in rows))


if __name__ == "__main__":
    main()
