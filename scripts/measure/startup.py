"""The wait for `--help`, and for step 1 of the demo with an empty cache and with a used one."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

from measure.sides import show, spread

COMMAND = [sys.executable, "-m", "pdg_jax.main"]


def _until_first_step(folder: str, name: str) -> dict[str, Any]:
    command = [*COMMAND, "--config", "demo", "--workdir", f"{folder}/{name}"]
    environment = os.environ | {"PDG_JAX_CACHE": f"{folder}/cache", "JAX_EXPLAIN_CACHE_MISSES": "1"}
    began, misses = time.perf_counter(), 0
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            misses += "PERSISTENT COMPILATION CACHE MISS" in line
            if line.startswith("Step 1 of"):
                process.kill()
                return {"run": name, "seconds to step 1": time.perf_counter() - began, "programs compiled": misses}
    sys.exit("The demo did not reach step 1.")


def startup(flags: argparse.Namespace) -> None:
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    show([{"--help, seconds": spread(np.array(seconds))}])
    with tempfile.TemporaryDirectory() as folder:
        show([_until_first_step(folder, name) for name in ("first", "second")])
