"""Runs in a bucket: what outlasts the disk, the bucket's failures, and the commands that read such a run."""

import shutil

import numpy as np
import pandas as pd
import pytest

import pdg_jax
from pdg_jax.errors import BucketError, UserError
from pdg_jax.files import buckets
from pdg_jax.files.arguments import fetched
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.records import ProgressRecord
from pdg_jax.store.workdir import holding
from tests.buckets import download, upload
from tests.support import after_step, losses_of, shapes_copy, tiny_config, train_until, weights_of


@pytest.fixture
def wipe_disk(tmp_path, monkeypatch):
    """Of the copies, that is. The compiled programs stay."""
    monkeypatch.setattr("pdg_jax.files.copies.cache_folder", lambda name: tmp_path / "disk" / name)
    monkeypatch.setattr("pdg_jax.urls.cache_root", lambda: str(tmp_path / "disk"))

    def wipe():
        shutil.rmtree(tmp_path / "disk", ignore_errors=True)
        (tmp_path / "disk/buckets").mkdir(parents=True)

    wipe()
    return wipe


def save(url, *steps, keep=2):
    with holding(url) as run, Checkpoints(run, writing=True, keep=keep) as checkpoints:
        (run / "config.json").write_text("{}")
        for step in steps:
            progress = ProgressRecord(step)
            checkpoints.save(step, {"count": np.full(2, step)}, progress, selected={"weight": np.full(3, step)})


def steps_in(url):
    return sorted({int(name.split("/")[0]) for name in buckets.objects(f"{url}/checkpoints")})


def latest_weight(run):
    return Checkpoints(run).arrays("selected")["weight"][0]


def test_the_bucket_and_a_readers_copy_keep_only_the_last_steps(bucket, wipe_disk):
    save(bucket, 1)
    assert latest_weight(fetched(bucket)) == 1
    save(bucket, 2, 3)
    copy = fetched(bucket)
    assert steps_in(bucket) == [2, 3]
    assert latest_weight(copy) == 3
    assert [each.name for each in (copy / "checkpoints").iterdir()] == ["3"]
    assert not (copy / "checkpoints/3/state").exists()


@pytest.mark.parametrize(("status", "cause"), [(503, "failed for .* InternalError"), (403, "was refused")])
def test_a_step_that_never_arrived_whole_counts_nowhere(status, cause, s3, gate, wipe_disk, tmp_path, monkeypatch):
    monkeypatch.setenv(buckets.PATIENCE, "0")
    monkeypatch.setattr(type(buckets._amazon()), "retries", 1)
    save(s3, 1, keep=1)
    gate.status, gate.fails = status, lambda request: request.startswith("PUT") and "/2/selected/" in request
    with pytest.raises(BucketError, match=cause):
        save(s3, 2, keep=1)
    gate.reset()
    assert steps_in(s3) == [1, 2]
    assert latest_weight(fetched(s3)) == latest_weight(download(s3, tmp_path / "copy")) == 1
    save(s3, 3, keep=1)
    assert steps_in(s3) == [3]


def test_a_writer_that_was_taken_for_dead_saves_nothing(s3, wipe_disk):
    save(s3, 1)
    with holding(s3) as run, Checkpoints(run, writing=True) as checkpoints:
        buckets.write(f"{s3}/.holders/9", b"")
        checkpoints.save(2, {}, ProgressRecord(2), selected={"weight": np.ones(3)})
        with pytest.raises(UserError, match="Another command took over"):
            checkpoints.wait()
    assert steps_in(s3) == [1]


@pytest.mark.usefixtures("quick_runs")
def test_a_run_outlasts_its_disk_and_an_outage_and_moves_to_a_disk(s3, gate, wipe_disk, tmp_path):
    keys = {"data.path": upload(shapes_copy(tmp_path), f"{s3}/data"), "train.checkpoint_every": 4}
    config, run = tiny_config("erm", keys), f"{s3}/run"
    unbroken = pdg_jax.train(tiny_config("erm", {"data.path": tmp_path / "shapes"}), tmp_path / "unbroken")
    train_until(2, config, run)
    wipe_disk()

    def outage():
        ends = len(gate.requests) + 7
        gate.fails = lambda request: len(gate.requests) < ends

    with after_step(3, outage):
        assert pdg_jax.train(config, run)["targets"] == unbroken["targets"]
    assert not [name for name in buckets.objects(run) if name.startswith(".")]
    copy = download(run, tmp_path / "copy")
    assert weights_of(copy) == weights_of(tmp_path / "unbroken")
    assert losses_of(copy) == losses_of(tmp_path / "unbroken")
    assert pdg_jax.evaluate(copy)["targets"] == unbroken["targets"]


@pytest.mark.usefixtures("quick_runs")
def test_steps_between_checkpoints_ask_nothing_of_the_bucket(s3, gate, wipe_disk, tmp_path):
    config = tiny_config("erm", {"data.path": upload(shapes_copy(tmp_path), f"{s3}/data")})
    requests = []

    def note():
        requests.append([each for each in gate.requests if ".holders" not in each])

    with after_step(1, note), after_step(11, note):
        train_until(11, config, f"{s3}/run")
    assert requests[0] == requests[1] != []


def test_a_run_from_a_disk_serves_from_a_bucket(clinic, gs, wipe_disk, tmp_path):
    folder, table, results = clinic
    run = upload(folder, f"{gs}/run")
    assert pdg_jax.evaluate(run, out=f"{gs}/scores.json")["targets"] == results["targets"]
    assert pdg_jax.predict(run, table, f"{gs}/answers.csv") == f"{gs}/answers.csv"
    assert pdg_jax.report(run, analyses=False) == f"{run}/report.html"
    written = download(gs, tmp_path / "written")
    here = pdg_jax.predict(folder, table, tmp_path / "answers.csv")
    pd.testing.assert_frame_equal(pd.read_csv(written / "answers.csv"), pd.read_csv(here))
    assert (written / "scores.json").exists()
    assert str(tmp_path) not in (written / "run/report.html").read_text()
