"""What a run began with besides its data: a config, a backbone and a method's code. It resumes only with the same."""

import dataclasses
import inspect
import logging
from pathlib import Path

from pdg_jax.config import flatten
from pdg_jax.errors import bullets, listing, require
from pdg_jax.files.arguments import CROSSVAL
from pdg_jax.files.storage import fingerprint
from pdg_jax.methods import METHODS
from pdg_jax.methods.base import Method
from pdg_jax.models.architecture import AnyArchitecture, architecture_from_json
from pdg_jax.pretrained.weights import Weights
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store import run_folder
from pdg_jax.store.records import Pin, RunRecord, pins_that_apply
from pdg_jax.store.run import Run

log = logging.getLogger(__name__)

# Like runtime.*, these do not decide the weights. Data and weights may move: their fingerprints are compared instead.
FREE_KEYS = (
    *("train.log_every", "train.checkpoint_every", "train.checkpoint_minutes", "train.keep_checkpoints"),
    *("data.path", "data.image_folder", "data.sources", "data.subgroups"),
)


def is_free(key: str) -> bool:
    return key.startswith("runtime.") or key in FREE_KEYS


def run_to_resume(folder: Path, requested: Experiment) -> Run | None:
    """None in a new folder. Refuses a run of another config."""
    run = Run(folder)
    if not run.begun:
        require(
            not (folder / run_folder.LISTING).exists(), f"{folder} is a sweep's folder. Give the run one of its own."
        )
        require(
            not (folder / CROSSVAL).exists(), f"{folder} is a cross-validation's folder. Give the run one of its own."
        )
        run_folder.require_no_own_files(folder, "--workdir")
        return None
    changed = changed_keys(run.record, requested)
    require(
        not changed, f"{folder} holds a run of another config. Choose another --workdir, or undo:{bullets(changed)}"
    )
    for pin in _pins(run.record, requested):
        if pin.warning:
            log.warning("%s %s", folder, pin.warning)
    return run


def _pins(record: RunRecord, requested: Experiment) -> list[Pin]:
    return pins_that_apply(record.pinned, flatten(record.requested), flatten(requested.plain()))


def changed_keys(record: RunRecord, requested: Experiment) -> list[str]:
    """A sentence for each key in which `requested` differs from what the run asked for, and from what it got."""
    before, resolved = flatten(record.requested), flatten(record.config)
    now = flatten(requested.plain()) | {pin.key: pin.value for pin in _pins(record, requested)}
    # A sweep chooses its runs' budget, and `train` may resume one of them.
    if now["train.budget"] == "auto":
        del now["train.budget"]
    return [
        f"{key} was {before[key]!r}, and is now {value!r}"
        for key, value in now.items()
        if key in before
        and value not in (before[key], resolved[key])
        and not is_free(key)
        and key != "model.pretrained"
    ]


def resumed_experiment(record: RunRecord, requested: Experiment) -> Experiment:
    """What the run resolved at its start, with the free keys of `requested` and any `data` key that it lacks."""
    before, located = flatten(record.requested), {f"data.{key}" for key in requested.settings.data.location()}
    config, now = record.config, requested.plain()
    for key, value in flatten(now).items():
        section, _, name = key.partition(".")
        if is_free(key) or key in located or (section == "data" and key not in before):
            config[section][name] = value
    return Experiment.parse(config)


def method_digest(method: Method) -> str | None:
    """Of the file that defines a user's method. None for a built-in method, or one defined in a notebook."""
    file = getattr(inspect.getmodule(type(method)), "__file__", None)
    if type(method) in METHODS.values() or not file or not file.endswith(".py"):
        return None
    return fingerprint(Path(file).read_bytes().decode(errors="replace").splitlines())


def check_method(run: Run, method: Method) -> None:
    require(
        run.record.method_digest in (None, method_digest(method)),
        f"The file of the method {run.record.method['name']} was edited after the run in {run.folder} began. "
        "Undo that, or start again in another --workdir.",
    )


def architecture_of(run: Run) -> AnyArchitecture:
    return architecture_from_json(run.predictor.architecture)


def with_recorded_architecture(run: Run, weights: Weights, tensors: str) -> Weights:
    """The run's own heads, activation and mean. Refuses unless `tensors` is the fingerprint that it began with."""
    require(
        run.record.fingerprints.weights == tensors,
        f"The weights at model.pretrained have changed since the run in {run.folder} began. "
        "Restore them, or start again in another --workdir.",
    )
    recorded = dataclasses.replace(architecture_of(run), image_size=weights.architecture.image_size)
    before, now = dataclasses.asdict(recorded), dataclasses.asdict(weights.architecture)
    if changed := [f"{name} was {before[name]}, and is now {now[name]}" for name in now if before[name] != now[name]]:
        log.warning(
            "%s keeps the architecture that it began with. A new run would read model.pretrained differently: %s.",
            *(run.folder, listing(changed, separator="; ")),
        )
    return Weights(recorded, weights.params)
