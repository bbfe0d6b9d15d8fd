import multiprocessing
import os
import signal
import time
import types

import pytest

from pdg_jax.data import loader

MB = 10**6


@pytest.mark.parametrize(("free", "expected"), [(64 * MB, 0), (500 * MB, 4), (8000 * MB, 14)])
def test_the_workers_fit_the_shared_memory(free, expected, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loader, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(loader.shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free))
    assert loader.workers_that_fit(14, batch_bytes=96 * 224 * 224 * 3) == expected
    assert ("--shm-size" in caplog.text) == (expected < 14)


def test_a_worker_outlives_signals_while_it_starts_and_can_start_jax_only_on_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    others = set(multiprocessing.active_children())
    with loader.prefetched(lambda _: os.environ["JAX_PLATFORMS"], range(2), batch_bytes=1, workers=1) as stream:
        while not (children := set(multiprocessing.active_children()) - others):
            time.sleep(0.01)
        for number in (signal.SIGTERM, signal.SIGINT):
            os.kill(next(iter(children)).pid, number)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
        assert list(stream) == ["cpu", "cpu"]
    assert os.environ["JAX_PLATFORMS"] == "cuda"
