"""A run folder: its record, who may write to it, and which commands may resume it."""

import contextlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from pdg_jax.config import DataConfig, flatten
from pdg_jax.errors import UserError, bullets, listing, require
from pdg_jax.files.storage import read_versioned, write_json

KIND, VERSION = "run folder", 1
RECORD, METRICS, RESULTS, COST = "config.json", "metrics.jsonl", "results.json", "cost.json"
CALIBRATION, PREDICTIONS, VALIDATION = "calibration.safetensors", "predictions.csv", "validation.csv"
GROUPS, IMAGE_GROUPS, CLUSTERS = "groups.csv", "image_groups.csv", "clusters.csv"
OWN_FILES = (RECORD, METRICS, RESULTS, COST, CALIBRATION, PREDICTIONS, VALIDATION, GROUPS, IMAGE_GROUPS, CLUSTERS)
# What marks the folder of a sweep.
LISTING = "sweep.json"
LOCK, HOLDER = ".lock", ".holder"
LIBRARIES = ("pdg_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")
# Like runtime.*, these do not decide the weights. Data and weights may move: their fingerprints are compared instead.
FREE_KEYS = ("train.log_every", "train.checkpoint_every", "data.path", "data.image_folder", "data.sources")
# A record's key for the generation of rules by which its data were read. The first release wrote none.
READING_RULES = "reading_rules"
# A process that was just killed may take a moment to let go.
LOCK_SECONDS = 3


def read_record(run: Path) -> dict[str, Any]:
    require(run.is_dir(), f"{run} does not exist, or is not a folder.")
    return read_versioned(run / RECORD, KIND, VERSION)


def write_record(run: Path, resolved: dict[str, Any], **more: Any) -> None:
    """The resolved config's sections are at the top level, so that `["train"]["steps"]` finds a setting."""
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in LIBRARIES}
    more[READING_RULES] = 2
    write_json(run / RECORD, {"format": KIND, "format_version": VERSION, **resolved, "versions": versions, **more})


def resolved_config(record: dict[str, Any]) -> dict[str, Any]:
    return {section: record[section] for section in record["requested"]}


def validation_chose(record: dict[str, Any], results: dict[str, Any]) -> bool:
    """Whether source validation had a say in which weights were kept. A probe has no step to choose."""
    train = record["train"]
    chooses = train["select"] == "validation" or train["average"] == "swad" or train["patience"]
    return bool(chooses and results["selected_step"])


def is_free(key: str) -> bool:
    return key.startswith("runtime.") or key in FREE_KEYS


def earlier_record(run: Path, requested: dict[str, Any]) -> dict[str, Any] | None:
    """The record of the run that this config resumes, or None in a new folder."""
    if not (run / RECORD).exists():
        require(not (run / LISTING).exists(), f"{run} is a sweep's folder. Give the run one of its own.")
        ours = [name for name in (METRICS, RESULTS, "checkpoints") if (run / name).exists()]
        require(not ours, f"{run} has {listing(ours)} but no {RECORD}. Choose another --workdir.")
        return None
    record = read_record(run)
    before, chosen, now = flatten(record["requested"]), flatten(resolved_config(record)), flatten(requested)
    # A key that the record lacks is newer than the run, or belongs to another method, whose name then differs.
    changed = [
        f"{key} was {before[key]!r}, and is now {value!r}"
        for key, value in now.items()
        if key in before and value not in (before[key], chosen[key]) and not is_free(key) and key != "model.pretrained"
    ]
    require(not changed, f"{run} holds a run of another config. Choose another --workdir, or undo:{bullets(changed)}")
    return record


def check_fingerprints(run: Path, record: dict[str, Any], now: dict[str, str]) -> None:
    causes = {
        "data": "The images or labels at data.path have changed",
        "weights": "The weights at model.pretrained have changed",
    }
    for name, value in now.items():
        require(
            record["fingerprints"][name] == value,
            f"{causes[name]} since the run in {run} began. Restore them, or start again in another --workdir.",
        )


def whereabouts(data: DataConfig) -> dict[str, Any]:
    """The keys of `data` that say where its images lie, as a record has them."""
    sources = json.loads(json.dumps([vars(source) for source in data.sources]))
    return {"path": data.path, "image_folder": data.image_folder, "sources": sources, "levels": data.levels}


def follow_data(run: Path, record: dict[str, Any], data: DataConfig) -> None:
    """Notes where data with the run's fingerprint lie now, so that `evaluate` and `report` find them."""
    moved = record["data"] | {key: value for key, value in whereabouts(data).items() if value or key in record["data"]}
    if moved != record["data"]:
        write_json(run / RECORD, record | {"data": moved})


def note_machine(run: Path, step: int, machine: dict[str, Any]) -> None:
    """Records the devices and kernels that train after `step`, unless they are those that trained up to it."""
    record = read_record(run)
    machines = [each for each in record.get("machines", []) if each["after_step"] < step]
    if not machines or machines[-1] != machines[-1] | machine:
        write_json(run / RECORD, record | {"machines": [*machines, {"after_step": step, **machine}]})


def own_files(run: Path, record: dict[str, Any]) -> list[Path]:
    """What no `--out` may replace: the run's files, and the tables that it was trained from."""
    data = Path(record["data"]["path"])
    sources = (data / Path(source["path"]).expanduser() for source in record["data"].get("sources", ()))
    return [*(run / name for name in OWN_FILES), data, *sources]


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a crash leaves nothing to clean up."""
    require(not folder.is_file(), f"{folder} is a file. --workdir takes a folder.")
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(LOCK_SECONDS)
    except filelock.Timeout as error:
        holder = (folder / HOLDER).read_text()
        raise UserError(f"{folder} is in use by {holder}. Stop that, or choose another --workdir.") from error
    try:
        (folder / HOLDER).write_text(f"process {os.getpid()} on {platform.node()}")
        yield
    finally:
        (folder / HOLDER).unlink(missing_ok=True)
        unused = new and os.listdir(folder) == [LOCK]  # noqa: PTH208
        if unused:
            (folder / LOCK).unlink()
            folder.rmdir()
        lock.release()


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The whole lines: a crash may have cut the last one short."""
    text = (run / METRICS).read_text() if (run / METRICS).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]
