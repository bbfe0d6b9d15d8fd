"""Real processes with loader workers, whose process group gets a SIGTERM at each stage of a run."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from pdg_jax.errors import STOPPED
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.run_folder import RESULTS, read_metrics
from tests.support import flags, weights_of

pytestmark = pytest.mark.slow

# The command line, but that it signals its own group once the function `name` has been called `calls` times.
SCRIPT = """
import itertools, os, pkgutil, signal, sys
from pdg_jax.data import loader
from pdg_jax.main import main

loader.MIN_FOR_WORKERS = 0
name, calls, count = sys.argv[1], int(sys.argv[2]), itertools.count(1)
if name:
    home, _, name = name.rpartition(".")
    owner = pkgutil.resolve_name(home)
    function = getattr(owner, name)

    def signalling(*arguments, **named):
        outcome = function(*arguments, **named)
        if next(count) == calls:
            os.killpg(0, signal.SIGTERM)
        return outcome

    setattr(owner, name, signalling)
sys.exit(main(sys.argv[3:]))
"""
WORKER_STARTED = "multiprocessing.context.SpawnProcess.start"
# An epoch is 4 steps. The run clusters before steps 1 and 5, and validates after step 40 alone.
KEYS = {
    "model.image_size": 16,
    "train.steps": 40,
    "train.eval_every": 40,
    "train.log_every": 1000,
    "method.cluster_epochs": "0,1",
    "method.cluster_block": 2,
    "method.cluster_statistic": "patch_statistics",
    "optim.lr": 1e-3,
    "train.checkpoint_minutes": 0,
    "train.warm_start": False,
}


def run_to_its_end(run, processes, keys, moment=("", 0), signalled=0, script=SCRIPT):
    """Each process's exit status, and what it said."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = {"runtime.processes": processes, "runtime.coordinator": f"127.0.0.1:{free.getsockname()[1]}"}
    with contextlib.ExitStack() as stack:
        started = []
        for index in range(processes):
            arguments = [*(moment if index == signalled else ("", 0)), "--config", "demo:pldg", "--workdir", run]
            arguments += flags(KEYS | keys | cluster | {"runtime.process": index})
            command = [sys.executable, "-c", script, *map(str, arguments)]
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
            started.append(stack.enter_context(process))
            stack.callback(kill_group, process)
        said = [process.communicate(timeout=400)[1] for process in started]
    print(moment, *said, sep="\n")
    return [process.returncode for process in started], said


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_sigterm_at_any_stage_stops_every_process_and_loses_nothing(processes, tmp_path):
    whole, run, last = tmp_path / "whole", tmp_path / "run", processes - 1

    def stopped(moment, signalled, workers=0):
        """The step that was saved, or None if there was nothing to save."""
        statuses, said = run_to_its_end(run, processes, {"runtime.workers": workers}, moment, signalled)
        assert statuses == [128 + signal.SIGTERM] * processes
        assert not any("Traceback" in each for each in said)
        if all(STOPPED in each for each in said):
            return None
        assert all(f"Stopped and saved after step {Checkpoints(run).latest}." in each for each in said)
        return Checkpoints(run).latest

    assert stopped(("pdg_jax.commands.train.join_cluster", 1), last) is None
    assert stopped(("pdg_jax.training.loop.first_state", 1), 0) is None
    # The workers start in this order: training's, those of each clustering, and validation's.
    assert stopped((WORKER_STARTED, 1), last, workers=1) is None
    assert stopped((WORKER_STARTED, 3), last, workers=1) == 4
    assert 10 <= stopped(("pdg_jax.training.loop.CheckpointClock.vote", 6), last, workers=1) < 40
    assert stopped((WORKER_STARTED, 4), 0, workers=2) == 40
    assert not Checkpoints(run).progress().finished
    assert stopped(("pdg_jax.store.checkpoint.Checkpoints.save", 1), last) == 40
    assert Checkpoints(run).progress().finished
    assert stopped(("pdg_jax.training.finish.calibrate", 1), last) is None
    assert not (run / RESULTS).exists()
    assert run_to_its_end(run, processes, {})[0] == [0] * processes

    by_the_clock = {"train.checkpoint_minutes": 1e-6, "train.keep_checkpoints": 40}
    assert run_to_its_end(whole, processes, by_the_clock)[0] == [0] * processes
    assert Checkpoints(whole).steps == list(range(1, 41, 3))
    assert (weights_of(run), read_metrics(run)) == (weights_of(whole), read_metrics(whole))
    assert (run / RESULTS).read_text() == (whole / RESULTS).read_text()


def test_two_processes_hear_of_a_failed_save_long_before_the_next(tmp_path):
    failing = "from pdg_jax.store import checkpoint\ncheckpoint._write = lambda *_: open('/')\n"
    keys = {"train.steps": 1000, "train.eval_every": 1000, "train.checkpoint_every": 300, "train.log_every": 1}
    statuses, said = run_to_its_end(tmp_path, 2, keys | {"method.cluster_epochs": "0"}, script=failing + SCRIPT)
    assert statuses == [1, 1]
    assert all("Could not save a checkpoint" in each for each in said)
    assert 300 < len(read_metrics(tmp_path)) < 600
