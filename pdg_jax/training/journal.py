"""A run's training log: `metrics.jsonl`, TensorBoard, and a progress bar."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter
from tqdm import tqdm

from pdg_jax.files.storage import replacing
from pdg_jax.store.run_folder import METRICS, read_metrics

log = logging.getLogger(__name__)


class Journal:
    """Resumes after step `done`. Lines that an interrupted run wrote after its last checkpoint are dropped."""

    def __init__(self, run: Path, done: int, steps: int, batch_size: int) -> None:
        kept = [line for line in read_metrics(run) if line["step"] <= done]
        with replacing(run / METRICS) as scratch:
            scratch.write_text("".join(json.dumps(line) + "\n" for line in kept))
        self.path, self.steps, self.batch_size = run / METRICS, steps, batch_size
        self.board = SummaryWriter(str(run / "tensorboard"), purge_step=done + 1 if done else None)
        self.bar = tqdm(total=steps, initial=done, unit="step", leave=False, disable=None, dynamic_ncols=True)
        self.last = (done, time.perf_counter())

    def advance(self, step: int) -> None:
        self.bar.update(step - self.bar.n)

    def write(self, step: int, values: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            if isinstance(value, float):
                self.board.add_scalar(name, value, step)
        seconds = (time.perf_counter() - self.last[1]) / (step - self.last[0])
        self.last = (step, time.perf_counter())
        if step == 1 and self.steps > 1:
            log.info("Step 1 of %d: loss %.3f, after %.1f s", self.steps, values["loss"], seconds)
            return
        scores = [
            f"{name} {value:.3f}" for name, value in values.items() if "validation/" in name and value is not None
        ]
        if scores:
            # These seconds include validation, so they would give a wrong speed and time left.
            log.info("Step %d of %d: loss %.3f, %s", step, self.steps, values["loss"], ", ".join(scores))
            return
        state = f"loss {values['loss']:.3f}, {self.batch_size / seconds:.1f} images/s"
        self.bar.set_postfix_str(state)
        if self.bar.disable:
            left = tqdm.format_interval(seconds * (self.steps - step))
            log.info("Step %d of %d: %s, %s left", step, self.steps, state, left)

    def flush(self) -> None:
        self.board.flush()

    def close(self) -> None:
        self.bar.close()
        self.board.close()
