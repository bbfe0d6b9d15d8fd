"""Which checkpoints are kept, and which one a run resumes from."""

import shutil

import jax.numpy as jnp
import pytest

from pdg_jax import UserError
from pdg_jax.config import AUTO
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.records import ProgressRecord


def save(checkpoints, step, **progress):
    checkpoints.save(step, {"w": jnp.full(3, step)}, ProgressRecord(step, **progress))
    checkpoints.wait()
    return sorted(int(each.name) for each in checkpoints.folder.iterdir())


@pytest.mark.parametrize(
    ("keep", "training", "finished"), [(AUTO, [2, 3], [4]), (1, [3], [4]), (3, [1, 2, 3], [2, 3, 4])]
)
def test_the_latest_checkpoints_are_kept(tmp_path, keep, training, finished):
    with Checkpoints(tmp_path, writing=True, keep=keep) as checkpoints:
        assert [save(checkpoints, step) for step in (1, 2, 3)][-1] == training
        assert save(checkpoints, 4, finished=True) == finished


def test_a_step_that_will_be_saved_again_is_never_the_only_one(tmp_path):
    with Checkpoints(tmp_path, writing=True, keep=1) as checkpoints:
        save(checkpoints, 1)
        assert save(checkpoints, 2, provisional={"loss": 1.0}) == [1, 2]
        assert save(checkpoints, 2, finished=True) == [2]
    assert Checkpoints(tmp_path).progress() == ProgressRecord(2, finished=True)


def test_resuming_falls_back_from_a_damaged_checkpoint_and_deletes_nothing_if_none_is_whole(tmp_path, caplog):
    def resumed():
        read = []
        with Checkpoints(tmp_path, writing=True) as checkpoints:
            checkpoints.resume(lambda: read.append(checkpoints.arrays("state")["w"].tolist()))
        return read

    with Checkpoints(tmp_path, writing=True) as checkpoints:
        save(checkpoints, 1)
        save(checkpoints, 2)
    shutil.rmtree(tmp_path / "checkpoints/2/state")
    assert resumed() == [[1, 1, 1]]
    assert "Falling back to the checkpoint of step 1" in caplog.text
    assert Checkpoints(tmp_path).steps == [1]
    shutil.rmtree(tmp_path / "checkpoints/1/state")
    with pytest.raises(UserError, match="checkpoints/1 is damaged"):
        resumed()
    assert Checkpoints(tmp_path).steps == [1]
