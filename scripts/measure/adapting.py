"""`adapt` beside `predict`, each as a whole command, on random crops of a run's target images. 100 have labels."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from measure.sides import show
from pdg_jax.store.run import Run
from pdg_jax.store.run_folder import PREDICTIONS

LABELS = 100


def _write_site(run: Path, folder: Path, count: int, side: int) -> Path:
    data, rng = Path(Run(run).settings.data.path), np.random.default_rng(0)
    targets = pd.read_csv(run / PREDICTIONS).sample(frac=1, random_state=0)
    originals = [Image.open(data / path).convert("RGB").resize((2 * side, 2 * side)) for path in targets["path"]]
    rows = []
    for index in range(count):
        original = index % len(originals)
        box = (*rng.uniform(0, side / 4, 2), *rng.uniform(7 * side / 4, 2 * side, 2))
        originals[original].resize((side, side), box=box).save(folder / f"{index}.jpg")
        rows.append((f"{index}.jpg", targets["label"].iloc[original] if index < LABELS else ""))
    pd.DataFrame(rows, columns=["path", "label"]).to_csv(folder / "site.csv", index=False)
    return folder / "site.csv"


def _cost(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak gigabytes on Linux."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "pdg_jax.main", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed.")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def adapting(flags: argparse.Namespace) -> None:
    rows = []
    for count in flags.images:
        with tempfile.TemporaryDirectory() as folder:
            table = _write_site(flags.run, Path(folder), count, flags.side)
            for command in flags.commands.split(","):
                out = Path(folder, "answers.csv" if command == "predict" else "bundle")
                seconds, peak = _cost(command, "--workdir", flags.run, "--data", table, "--out", out)
                rows.append({"images": str(count), "command": command, "s": f"{seconds:.0f}", "peak GB": f"{peak:.2f}"})
    show(rows)
