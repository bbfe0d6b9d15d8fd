"""Trains PLDG on two processes from a bucket into a bucket, killing them again and again and wiping their disks.

    python scripts/survive_preemption.py gs://BUCKET/trial --kills 10

It checks that the run ends in an unbroken run's weights, bit for bit. Each process has a disk of its own, which is a
folder that serves as its cache and its working directory. Each SIGKILL falls at a random moment: while the
processes start, or soon after a checkpoint has begun to arrive. The bucket keeps `data`, `unbroken` and `killed`.
"""

import argparse
import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from pdg_jax.data.readers.synthetic import shapes_folder
from pdg_jax.files import buckets
from pdg_jax.files.arguments import fetched
from pdg_jax.files.copies import ARRIVING, in_parallel
from survive_kills import SETTINGS, ending

Hosts = list[subprocess.Popen[bytes]]


def upload_data(url: str) -> None:
    folder = shapes_folder("shapes:50")
    files = [file for file in folder.rglob("*") if file.is_file()]
    in_parallel(lambda file: buckets.upload(file, f"{url}/{file.relative_to(folder)}"), files)


@contextlib.contextmanager
def two_hosts(run: str, flags: list[str]) -> Iterator[Hosts]:
    """On leaving, both are killed and their disks are gone. If either failed by itself, so does this script."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = [f"--config.runtime.coordinator=127.0.0.1:{free.getsockname()[1]}", "--config.runtime.processes=2"]
    command = [sys.executable, "-m", "pdg_jax.main", "--config", "demo:pldg", "--workdir", run, *flags, *cluster]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        hosts = []
        for index in range(2):
            (disk := Path(folder, f"host {index}")).mkdir()
            own = os.environ | {"PDG_JAX_CACHE": str(disk / "cache"), "TMPDIR": str(disk)}
            arguments = [*command, f"--config.runtime.process={index}"]
            hosts.append(subprocess.Popen(arguments, cwd=disk, env=own, stdout=log, stderr=log))
        try:
            yield hosts
            failed = any(host.poll() for host in hosts)
        finally:
            for host in hosts:
                host.kill()
            for host in hosts:
                host.wait()
        if failed:
            log.seek(0)
            sys.exit(log.read().decode())


def checkpoints_in(run: str) -> dict[int, bool]:
    """Whether each is whole."""
    names = buckets.objects(f"{run}/checkpoints")
    return {step: f"{step}/{ARRIVING}" not in names for step in sorted({int(name.split("/")[0]) for name in names})}


def running(hosts: Hosts) -> bool:
    return all(host.poll() is None for host in hosts)


def completed(run: str, flags: list[str]) -> list[object]:
    with two_hosts(run, flags) as hosts:
        for host in hosts:
            host.wait()
    return ending(fetched(run))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bucket", help="an empty folder, as gs://BUCKET/NAME or s3://BUCKET/NAME")
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=120)
    given, overrides = parser.parse_known_args()
    if buckets.objects(given.bucket):
        sys.exit(f"{given.bucket} is not empty.")
    data, run, rng = f"{given.bucket}/data", f"{given.bucket}/killed", random.Random(given.seed)
    settings = SETTINGS | {"data.path": data, "train.steps": given.steps}
    flags = [*(f"--config.{key}={value}" for key, value in settings.items()), *overrides]
    upload_data(data)
    expected = completed(f"{given.bucket}/unbroken", flags)
    for kill in range(given.kills):
        step = 0 if kill % 4 == 0 else rng.randint(1, 8) + (3 * given.steps // 4) * kill // given.kills
        with two_hosts(run, flags) as hosts:
            while running(hosts) and max(checkpoints_in(run), default=0) < step:
                time.sleep(0.5)
            time.sleep(rng.uniform(0, 1) if step else rng.uniform(5, 45))
            ended = not running(hosts)
        if ended:
            sys.exit(f"The run ended before kill {kill + 1}. Raise --steps.")
        left = [f"{step} {'whole' if whole else 'in part'}" for step, whole in checkpoints_in(run).items()]
        print(f"Kill {kill + 1} left {', '.join(left) or 'no checkpoint'}.", flush=True)
    if (found := completed(run, flags)) != expected:
        sys.exit(f"The killed run differs from the unbroken one: {found[0]} against {expected[0]}")
    print(f"After {given.kills} kills the weights, optimiser, log and results are those of the unbroken run.")


if __name__ == "__main__":
    main()
