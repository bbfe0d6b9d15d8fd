"""Real processes, killed and interrupted."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import pdg_jax
from pdg_jax.files.storage import cache_folder
from pdg_jax.store.run_folder import read_metrics
from tests.support import ROOT, command, flags, losses_of, shapes_copy, tiny_backbone, tiny_config, weights_of

pytestmark = pytest.mark.usefixtures("quick_runs")

KEYS = {"train.steps": 28, "train.checkpoint_every": 7, "optim.lr": 1e-3}


@contextlib.contextmanager
def started(*arguments):
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_sigkill_while_preparing_and_while_saving_loses_nothing(tmp_path, monkeypatch):
    keys = KEYS | {"data.path": shapes_copy(tmp_path), "train.checkpoint_every": 3}
    config, arguments = tiny_config("erm", keys), flags(keys)
    whole, run, cache = (tmp_path / name for name in ("whole", "run", "cache"))
    results = pdg_jax.train(config, whole)

    def preparing():
        return any(cache.glob("prepared/*.incomplete"))

    def saving_again():
        return (run / "checkpoints/3").exists() and any(run.glob("checkpoints/*tmp*"))

    monkeypatch.setenv("PDG_JAX_CACHE", str(cache))
    for moment in (preparing, saving_again):
        with started("--config", "demo:erm", "--workdir", run, *arguments) as process:
            wait_until(moment, process)
        assert process.returncode == -signal.SIGKILL
    assert pdg_jax.train(config, run) == results
    assert weights_of(run) == weights_of(whole)
    assert read_metrics(run) == read_metrics(whole)


@pytest.mark.slow
def test_the_script_that_kills_a_run_at_random_moments():
    script = [
        sys.executable,
        ROOT / "scripts/survive_kills.py",
        "--kills=2",
        "--steps=20",
        f"--config.model.pretrained={tiny_backbone()}",
    ]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache_folder("compiled"))}
    done = subprocess.run(script, capture_output=True, text=True, timeout=600, env=environment)
    assert done.returncode == 0, done.stderr
    assert "Kill 1: preparing" in done.stdout


def test_ctrl_c_saves_and_a_dead_loader_process_ends_the_run(tmp_path):
    arguments = ["--config", "demo:erm", "--workdir", tmp_path]
    arguments += flags({"train.steps": 100_000, "train.eval_every": 1000, "runtime.workers": 1})
    with started(*arguments) as process:
        wait_until(lambda: len(read_metrics(tmp_path)) > 3, process)
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    done = len(read_metrics(tmp_path))
    assert process.returncode == 130
    assert f"Stopped and saved after step {done}. The same command resumes" in said
    assert "Traceback" not in said
    if sys.platform != "linux":
        return
    with started(*arguments) as process:
        wait_until(lambda: len(read_metrics(tmp_path)) > done, process)
        for child in " ".join(
            each.read_text() for each in Path(f"/proc/{process.pid}/task").glob("*/children")
        ).split():
            if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
                os.kill(int(child), signal.SIGKILL)
        said = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert "The input pipeline failed at step" in said


@pytest.mark.parametrize(("method", "killed"), [("erm", False), pytest.param("pldg", True, marks=pytest.mark.slow)])
def test_two_processes_give_one_processs_losses(method, killed, tmp_path):
    keys = KEYS | ({"method.cluster_epochs": "0,1"} if method == "pldg" else {})
    alone = pdg_jax.train(tiny_config(method, keys), tmp_path / "one")
    run = tmp_path / "two"

    def pair(stack):
        with socket.create_server(("127.0.0.1", 0)) as free:
            cluster = {"runtime.processes": 2, "runtime.coordinator": f"127.0.0.1:{free.getsockname()[1]}"}
        own = [flags(keys | cluster | {"runtime.process": index}) for index in range(2)]
        return [stack.enter_context(started("--config", f"demo:{method}", "--workdir", run, *each)) for each in own]

    if killed:
        with contextlib.ExitStack() as stack:
            first, second = pair(stack)
            wait_until(lambda: len(read_metrics(run)) > 16, first)
            second.kill()
            # The other would notice by itself, but only after JAX's heartbeat timeout of 100 seconds.
            first.kill()
    with contextlib.ExitStack() as stack:
        processes = pair(stack)
        said = [process.communicate(timeout=300)[1] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], said
    assert ("Resuming after step" in said[0]) == killed
    np.testing.assert_allclose(losses_of(run), losses_of(tmp_path / "one"), rtol=1e-3)
    assert pdg_jax.evaluate(run)["targets"]["poster"]["accuracy"] == alone["targets"]["poster"]["accuracy"]
