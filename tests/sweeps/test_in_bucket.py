import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pdg_jax
from pdg_jax.files import buckets
from pdg_jax.store.run_folder import read_metrics
from pdg_jax.sweeps import launch, logs
from tests.buckets import download
from tests.support import shell_script, tiny_keys


@pytest.mark.parametrize("launcher", ["serial", "gpus"])
def test_logs_and_failures_reach_the_bucket(s3, tmp_path, monkeypatch, launcher):
    def sweep(worker, message):
        with monkeypatch.context() as patch, pytest.raises(pdg_jax.UserError, match=message):
            patch.setattr(sys, "executable", shell_script(tmp_path / "python", f"head -n 1; {worker}"))
            pdg_jax.sweep("demo:erm", s3, seeds=[0, 1], launcher=launcher, overrides=keys)

    keys = tiny_keys()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    sweep("echo 'Error: No memory.'; exit 1", "seed0: No memory.\n.*seed1: No memory.")
    sweep("exit 143", "seed0: Stopped before its end")
    assert set(buckets.objects(s3)) == {"sweep.json", "logs/erm--poster--seed0.log", "logs/erm--poster--seed1.log"}
    first, error, second = buckets.read(f"{s3}/logs/erm--poster--seed1.log").decode().splitlines()
    assert json.loads(first)["workdir"] == f"{s3}/erm--poster--seed1"
    assert (error, second) == ("Error: No memory.", first)


def test_a_log_is_sent_while_its_run_goes_on(gs, monkeypatch):
    monkeypatch.setattr(logs, "SENDING_SECONDS", 0.01)
    with logs.new_attempt(f"{gs}/run") as output:
        output.write(b"Step 1")
        output.flush()
        for _ in range(3000):
            if buckets.objects(gs):
                break
            time.sleep(0.01)
        assert buckets.read(f"{gs}/logs/run.log") == b"Step 1"


@pytest.mark.usefixtures("quick_runs")
def test_a_sweep_in_a_bucket_skips_finished_runs_and_refuses_other_settings(s3, monkeypatch):
    trained = []
    monkeypatch.setattr(launch, "carry_out", lambda run, *_: trained.append(pdg_jax.train(run.config, run.workdir)))
    for _ in range(2):
        assert pdg_jax.sweep("demo:erm", s3, overrides=tiny_keys()) == [f"{s3}/erm--poster--seed0"]
    assert len(trained) == 1
    with pytest.raises(pdg_jax.UserError, match=f"^{s3} holds runs of another config"):
        pdg_jax.sweep("demo:erm", s3, seeds=[1], overrides=tiny_keys({"optim.lr": 0.5}))
    with pytest.raises(pdg_jax.UserError, match="is a run's folder"):
        pdg_jax.sweep("demo:erm", f"{s3}/erm--poster--seed0", overrides=tiny_keys())


@pytest.mark.slow
def test_real_runs_fail_resume_and_are_reported_each_time_from_an_empty_disk(bucket, tmp_path, monkeypatch):
    keys = tiny_keys({"train.steps": 300, "train.eval_every": 300, "train.batch_size": 3, "train.checkpoint_every": 50})
    run, log = f"{bucket}/erm--poster--seed0", f"{bucket}/logs/erm--poster--seed0.log"
    carry_out = launch.carry_out

    def stopping_at_a_checkpoint(pending, gpu, running):
        with ThreadPoolExecutor(1) as pool:
            attempt = pool.submit(carry_out, pending, gpu, running)
            while not attempt.done() and not buckets.objects(f"{run}/checkpoints"):
                time.sleep(0.1)
            running[-1].terminate()
            return attempt.result()

    with monkeypatch.context() as patch, pytest.raises(pdg_jax.UserError, match="Stopped before its end"):
        patch.setenv("PDG_JAX_CACHE", str(tmp_path / "first"))
        patch.setattr(launch, "carry_out", stopping_at_a_checkpoint)
        pdg_jax.sweep("demo:erm", bucket, overrides=keys)

    monkeypatch.setenv("PDG_JAX_CACHE", str(tmp_path / "second"))
    slurm = {"cluster": "local", "gpus_per_node": 0}
    with pytest.raises(pdg_jax.UserError, match=r"1 run.*\n.*coral--poster--seed0: train.batch_size=3 is too small"):
        pdg_jax.sweep("demo", bucket, methods=["erm", "coral"], launcher="slurm", slurm=slurm, overrides=keys)
    text = buckets.read(log).decode()
    assert f"Training erm in {run} " in text and "Resuming after step" in text and str(tmp_path) not in text

    monkeypatch.setenv("PDG_JAX_CACHE", str(tmp_path / "third"))
    assert pdg_jax.report(bucket) == f"{bucket}/report.html"
    copy = download(bucket, tmp_path / "copy")
    assert [line["step"] for line in read_metrics(copy / "erm--poster--seed0")] == list(range(1, 301))
    assert "is too small" in (copy / "report/missing.csv").read_text()
