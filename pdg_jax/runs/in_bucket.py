"""The checkpoints of a run whose folder is a local copy of one in a bucket. For a run on a disk these do nothing."""

from pathlib import Path


def stored_steps(run: Path) -> list[int] | None:
    """The whole checkpoints in the bucket, or None for a run on a disk."""
    return None


def fetch_checkpoint(run: Path, step: int, with_state: bool) -> None:
    """Puts the step in the local copy. Without `with_state`, its `state` folder may be absent."""


def publish_checkpoint(run: Path, step: int, kept: list[int]) -> None:
    """Uploads the step and the run's other files, and deletes from the bucket the steps that are not in `kept`.

    Process 0 calls it off the training thread, once the step is whole on disk. It may block while the bucket is down.
    """


def discard_checkpoint(run: Path, step: int) -> None:
    """Deletes from the bucket a step that is damaged, or that is about to be saved again. Process 0 calls it.

    Every process then deletes its own copy of the step, so a later fetch must download it again.
    """
