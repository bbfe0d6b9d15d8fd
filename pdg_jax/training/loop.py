"""The training loop, which names no method. Steps are counted as updates done."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pdg_jax.data.dataset import Dataset
from pdg_jax.data.loader import Sampler, TrainingBatches, training_stream
from pdg_jax.devices.mesh import own_rows
from pdg_jax.errors import Interrupted, UserError
from pdg_jax.evaluation.predictor import Predictor
from pdg_jax.models.arrays import Params
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.checkpoint import Checkpoints
from pdg_jax.training.journal import Journal
from pdg_jax.training.reclustering import Reclustering
from pdg_jax.training.run_step import RunStep
from pdg_jax.training.selection import Selection
from pdg_jax.training.signals import StopRequest, listening
from pdg_jax.training.start import first_state
from pdg_jax.training.step import Metrics

log = logging.getLogger(__name__)

# The host runs this many steps ahead, which keeps the device fed and still lets a signal be answered soon.
AHEAD = 2
# Counted from where this process took up the run, so that the trace misses compilation.
PROFILED = range(3, 6)


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


class QueuedStep(NamedTuple):
    """A step that the device may still be working on."""

    step: int
    metrics: Metrics
    # What to log beside the metrics, or None if the step is not logged.
    notes: dict[str, Any] | None
    vote: jax.Array | None


def _require_finite(step: int, metrics: Metrics) -> None:
    if not math.isfinite(metrics["loss"]):
        terms = ", ".join(f"{name} {float(value):.3g}" for name, value in metrics.items())
        raise FloatingPointError(f"The loss is not finite at step {step} ({terms}).")


class Loop:
    def __init__(
        self, run: Path, step: RunStep, predictor: Predictor, dataset: Dataset, checkpoints: Checkpoints
    ) -> None:
        self.run, self.step, self.dataset, self.checkpoints = run, step, dataset, checkpoints
        self.predictor, self.config = predictor, step.settings.train
        self.steps = self.config.steps if step.method.takes_steps else 0
        self.selection, self.clustering = Selection(step, predictor, dataset), Reclustering(step, dataset)
        self.queued: collections.deque[QueuedStep] = collections.deque()
        self.journal: Journal | None = None
        # With several processes, the signal that all of them know of at this step.
        self.agreed_signal = 0
        self.done, self.saved, self.finished = 0, checkpoints.latest, False
        # Of all the processes that have worked on this run, up to its last checkpoint.
        self.seconds, self.began = 0.0, time.perf_counter()

    def start(self, weights: Weights, inherited: Params) -> None:
        if self.saved is None:
            self.state = first_state(self.step, weights, inherited, self.dataset)
            return
        self.checkpoints.resume(self._restore)
        log.info("Resuming after step %d.", self.done)

    def _restore(self) -> None:
        """From the latest checkpoint. It replaces all that an attempt on a damaged one may have left."""
        progress = self.checkpoints.progress()
        self.saved = self.done = self.checkpoints.steps[-1]
        self.finished, self.seconds = progress["finished"], progress["seconds"]
        self.selection = Selection(self.step, self.predictor, self.dataset)
        self.selection.restore(progress["selection"], self.checkpoints)
        self.clustering.watched = self.checkpoints.arrays("watched") if self.config.track_clusters and self.done else {}
        self.clustering.history = self.checkpoints.arrays("clusterings") if progress.get("clusterings") else {}
        self.state = self.checkpoints.state(self.step.abstract_state)

    def complete(self) -> None:
        """Trains to the end, and saves."""
        if self.finished:
            return
        try:
            with listening(self.step.layout) as request, contextlib.ExitStack() as stack:
                self._train(request, stack)
            self._save(final=True)
            self.checkpoints.wait()
        except FloatingPointError as error:
            self.checkpoints.wait()
            kept = (
                "No checkpoint had been saved."
                if self.saved is None
                else f"The checkpoint of step {self.saved} is kept."
            )
            cause = error.args[0] if error.args else f"The model is not finite after step {self.done}."
            raise UserError(f"{cause} {kept} Lower optim.lr or set optim.clip_norm=1, in a new --workdir.") from error

    def _train(self, request: StopRequest, stack: contextlib.ExitStack) -> None:
        config, layout, first = self.config, self.step.layout, self.done
        if jax.process_index() == 0:
            self.journal = stack.enter_context(
                contextlib.closing(Journal(self.run, self.done, self.steps, config.batch_size))
            )
        profile, alone = stack.enter_context(contextlib.ExitStack()), jax.process_count() == 1
        for rows in stack.enter_context(contextlib.closing(self._batches(request))):
            if self.step.settings.runtime.profile and self.done - first == PROFILED.start:
                profile.enter_context(jax.profiler.trace(self.run / "tensorboard"))
            self.state, notes = self.clustering.before_update(self.state, self.done)
            compiled = self.step.compiled_after(self.done)
            self.state, metrics = compiled(self.state, layout.put_rows(rows), self.step.train_step.key)
            self.done += 1
            last = self.done == self.steps
            # A model predicts with its prompts, so it is not scored before they have begun to train.
            evaluating = last or (self.done % config.eval_every == 0 and self.done > self.step.erm_steps)
            logged = bool(notes) or evaluating or self.done == 1 or self.done % config.log_every == 0
            if evaluating:
                self._collect(ahead=0)
                _require_finite(self.done, metrics)
                notes |= self.selection.evaluate(self.state, self.done)
            vote = request.vote() if logged and not alone else None
            self.queued.append(QueuedStep(self.done, metrics, notes if logged else None, vote))
            self._collect(ahead=0 if evaluating or self.done == 1 else AHEAD)
            if self.step.settings.runtime.profile and self.done - first == PROFILED.stop:
                jax.block_until_ready(metrics)
                profile.close()
            if self.journal:
                self.journal.advance(self.done)
            if last or self.selection.ended:
                break
            if alone and self.checkpoints.failed:
                self.checkpoints.wait()
            if number := request.signal if alone else self.agreed_signal:
                self._interrupt(number)
            if self.done % config.checkpoint_every == 0:
                self._save(final=False)
        if self.done < self.steps:
            log.info("Stopping early after step %d: validation no longer improves.", self.done)

    def _batches(self, request: StopRequest) -> Generator[Any, None, None]:
        settings, size = self.step.settings, self.config.batch_size
        sampler = Sampler.create(self.dataset, size, self.step.method.pooled, settings.data.balance == "sampling")
        batches = TrainingBatches(
            self.dataset, settings.data, sampler, own_rows(size), settings.model.image_size, settings.seed
        )
        try:
            with training_stream(batches, self.done, self.steps, self.step.layout.workers) as stream:
                yield from stream
        except Exception as error:
            # A scheduler's SIGTERM ends loader processes that are still starting.
            if request.signal and jax.process_count() == 1:
                self._interrupt(request.signal)
            cause = str(error).strip().rpartition("\n")[2][:300] or type(error).__name__
            raise UserError(
                f"The input pipeline failed at step {self.done + 1}: {cause}\n"
                "The same command resumes from the last checkpoint. If memory ran out, lower runtime.workers. "
                'A script must call pdg_jax.train under `if __name__ == "__main__":`.'
            ) from error

    def _collect(self, ahead: int) -> None:
        """Waits for all but the last `ahead` of the queued steps, and logs them."""
        while len(self.queued) > ahead:
            step, metrics, notes, vote = self.queued.popleft()
            _require_finite(step, metrics)
            if vote is not None:
                self.agreed_signal = int(vote)
            if self.journal and notes is not None:
                values = {name: float(value) for name, value in jax.device_get(metrics).items()}
                self.journal.write(step, {"loss": values["loss"]} | values | notes)

    def _interrupt(self, number: int) -> None:
        if self.done and self.done != self.saved:
            self._save(final=False)
        self.checkpoints.wait()
        raise Interrupted(f"Stopped and saved after step {self.done}. The same command resumes {self.run}.", number)

    def _save(self, final: bool) -> None:
        self._collect(ahead=0)
        if not _all_finite(self.state.params):
            raise FloatingPointError
        step, selected = self.selection.selected(self.state, self.done, final)
        selection, segments = self.selection.stored()
        self.seconds, self.began = self.seconds + time.perf_counter() - self.began, time.perf_counter()
        progress = {"finished": final, "selected_step": step, "selection": selection, "seconds": self.seconds}
        progress["clusterings"] = list(self.clustering.history)
        clusters = {"clusterings": dict(self.clustering.history), "watched": dict(self.clustering.watched)}
        if self.journal:
            self.journal.flush()
        self.checkpoints.save(self.done, self.state, progress, selected=selected, segments=segments, **clusters)
        self.saved = self.done
