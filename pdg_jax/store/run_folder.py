"""A run folder: its record, who may write to it, and which commands may resume it."""

import contextlib
import fcntl
import importlib.metadata
import json
import logging
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from pdg_jax.config import DataConfig, Settings, flatten, parse_section
from pdg_jax.errors import UserError, brief, bullets, listing, require
from pdg_jax.files import copies, lease
from pdg_jax.files.spreadsheets import read_csv
from pdg_jax.files.storage import file_digest, fingerprint, read_json, read_versioned, require_keys, write_json
from pdg_jax.methods import METHODS
from pdg_jax.store.former_defaults import pinned_keys, with_implied_keys

log = logging.getLogger(__name__)

KIND, VERSION = "run folder", 3
RECORD, METRICS, RESULTS, COST = "config.json", "metrics.jsonl", "results.json", "cost.json"
CALIBRATION, PREDICTIONS, VALIDATION = "calibration.safetensors", "predictions.csv", "validation.csv"
GROUPS, IMAGE_GROUPS, CLUSTERS = "groups.csv", "image_groups.csv", "clusters.csv"
SEEN, DIGESTS = "seen.safetensors", "digests.json"
OWN_FILES = (
    *(RECORD, METRICS, RESULTS, COST, CALIBRATION, PREDICTIONS, VALIDATION),
    *(GROUPS, IMAGE_GROUPS, CLUSTERS, SEEN, DIGESTS),
)
RESTORE = "Restore it from a copy of the run."
# The cure for any file that the end of a run writes.
FINISH_AGAIN = f"To write it again, delete the run's {RESULTS} and repeat the command that trained it."
RECORD_KEYS = dict.fromkeys(("requested", "predictor", "fingerprints", "training_images", "versions"), dict)
RESULTS_KEYS = {
    "method": str,
    "metric": str,
    "selected_step": int,
    "notes": list,
    **dict.fromkeys(("validation", "validation_intervals"), dict | None),
    **dict.fromkeys(("validation_domains", "targets", "target_intervals", "targets_by_group", "calibration"), dict),
}
# What marks the folder of a sweep.
LISTING = "sweep.json"
LOCK, HOLDER = ".lock", ".holder"
LIBRARIES = ("pdg_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")
# Like runtime.*, these do not decide the weights. Data and weights may move: their fingerprints are compared instead.
FREE_KEYS = (
    *("train.log_every", "train.checkpoint_every", "train.checkpoint_minutes", "train.keep_checkpoints"),
    *("data.path", "data.image_folder", "data.sources"),
)
# What the first release did, which had no key for it.
IMPLIED_KEYS = {"data.group_rule": "mean", "optim.name": "adamw", "optim.momentum": 0.9}
# A record's key for the generation of rules by which its data were read. The first release wrote none.
READING_RULES = "reading_rules"
# A record has this key if the run went on from a run or a bundle.
EARLIER_MODEL = "earlier_model"
# As `Split.to_json` gives it. A run without it draws its split again from the seed.
SPLIT = "split"
# A process that was just killed may take a moment to let go.
LOCK_SECONDS = 3


def read_record(run: Path) -> dict[str, Any]:
    require(run.is_dir(), f"{run} does not exist, or is not a folder.")
    file = run / RECORD
    record = read_versioned(file, KIND, VERSION)
    require_keys(record, RECORD_KEYS, file, RESTORE)
    require_keys(record, {name: type(section) for name, section in record["requested"].items()}, file, RESTORE)
    require_keys(flatten(resolved_config(record)), dict.fromkeys(flatten(record["requested"]), object), file, RESTORE)
    try:
        parse_section(Settings, {name: each for name, each in resolved_config(record).items() if name != "method"})
    except UserError as error:
        raise UserError(f"{file} is damaged or was edited: {error} {RESTORE}") from error
    unedited = record.get("predictor_digest") in (None, predictor_digest(record["predictor"]))
    require(unedited, f'The "predictor" of {file} was edited. {RESTORE}')
    return with_implied_keys(record)


def predictor_digest(stored: dict[str, Any]) -> str:
    """Of a predictor's description, but for its method's name: a user's file may move."""
    return fingerprint({key: value for key, value in flatten(stored).items() if key != "method.name"})


def announce_import(run: Path, method: str) -> None:
    """To be called before a method is imported that a run's record names, and the user did not."""
    if method not in METHODS:
        log.warning("Importing %s, the method that %s names. This runs the code in its file.", method, run / RECORD)


def write_results(run: Path, results: dict[str, Any]) -> None:
    """Marks the run as finished, after noting the digests of what the model and its card are later made from."""
    digests = {name: file_digest(run / name) for name in (CALIBRATION, SEEN)}
    write_json(run / DIGESTS, digests | {RESULTS: fingerprint(results)})
    write_json(run / RESULTS, results)


def read_results(run: Path) -> dict[str, Any]:
    try:
        results = read_json(run / RESULTS)
    except UserError as error:
        raise UserError(f"{error}. {FINISH_AGAIN}") from error
    require_keys(results, RESULTS_KEYS, run / RESULTS, FINISH_AGAIN)
    unedited = _digests(run).get(RESULTS) in (None, fingerprint(results))
    require(unedited, f"{run / RESULTS} is damaged or was edited. {FINISH_AGAIN}")
    return results


def whole_file(run: Path, name: str) -> Path:
    """The finished run's file of this name, checked against its digest."""
    file, expected = run / name, _digests(run).get(name)
    require(file.is_file(), f"{file} is missing. {FINISH_AGAIN}")
    require(expected in (None, file_digest(file)), f"{file} is damaged or was edited. {FINISH_AGAIN}")
    return file


def _digests(run: Path) -> dict[str, str]:
    """The first runs have none."""
    if not (run / DIGESTS).exists():
        return {}
    try:
        digests = read_json(run / DIGESTS)
    except UserError as error:
        raise UserError(f"{error}. {FINISH_AGAIN}") from error
    require_keys(digests, {RESULTS: str}, run / DIGESTS, FINISH_AGAIN)
    return digests


def write_record(run: Path, resolved: dict[str, Any], **more: Any) -> None:
    """The resolved config's sections are at the top level, so that `["train"]["steps"]` finds a setting."""
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in LIBRARIES}
    more[READING_RULES] = 2
    record = {"format": KIND, "format_version": VERSION, **resolved, "versions": versions, **more}
    write_json(run / RECORD, record | {"predictor_digest": predictor_digest(record["predictor"])})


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
        require_no_own_files(run, "--workdir")
        return None
    record = read_record(run)
    changed = changed_keys(record, requested)
    require(not changed, f"{run} holds a run of another config. Choose another --workdir, or undo:{bullets(changed)}")
    if requested["method"].get("gate") and predates_gate(record):
        log.warning("%s began before method.gate existed, and stays without. For a gate, use another --workdir.", run)
    return record


def changed_keys(record: dict[str, Any], requested: dict[str, Any]) -> list[str]:
    """A sentence for each key in which `requested` is another config than the run's."""
    before, chosen = IMPLIED_KEYS | flatten(record["requested"]), IMPLIED_KEYS | flatten(resolved_config(record))
    now = flatten(requested) | pinned_keys(record, requested)
    # A sweep chooses its runs' budget, and `train` may resume one of them.
    if now["train.budget"] == "auto":
        del now["train.budget"]
    # Any other key that the record lacks is newer, or belongs to another method, whose name then differs.
    before = {key: value for key, value in chosen.items() if key not in before} | before
    return [
        f"{key} was {before[key]!r}, and is now {value!r}"
        for key, value in now.items()
        if key in before and value not in (before[key], chosen[key]) and not is_free(key) and key != "model.pretrained"
    ]


def predates_gate(record: dict[str, Any]) -> bool:
    """Whether this is a run of DoPrompt or its kin, by a release whose recipe did not gate their prompts."""
    return "adapted_loss" in record["method"] and "gate" not in record["method"]


def require_no_own_files(folder: Path, argument: str) -> None:
    """A folder that holds no run may hold a user's own files, under names that a run would write."""
    taken = [name for name in (*OWN_FILES, "checkpoints") if (folder / name).exists()]
    require(not taken, f"{folder} has {listing(taken)} but no {RECORD}. Choose another {argument}.")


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
    """Records the devices and kernels that train after `step`, unless they are those that trained up to it.

    What is written from here on is of today's format, so a run of an earlier one takes its version.
    """
    record = read_record(run)
    machines = [each for each in record.get("machines", []) if each["after_step"] < step]
    if not machines or machines[-1] != machines[-1] | machine:
        write_json(
            run / RECORD, record | {"format_version": VERSION, "machines": [*machines, {"after_step": step, **machine}]}
        )


def own_files(run: Path, record: dict[str, Any]) -> list[Path]:
    """What no `--out` may replace: the run's files, and the tables that it was trained from."""
    data = Path(record["data"]["path"])
    sources = (data / Path(source["path"]).expanduser() for source in record["data"].get("sources", ()))
    return [*(run / name for name in OWN_FILES), data, *sources]


@contextlib.contextmanager
def holding(folder: Path, argument: str = "--workdir") -> Iterator[None]:
    """The system frees the lock when its process dies, so a crash leaves nothing to clean up."""
    require(not folder.is_file(), f"{folder} is a file. {argument} takes a folder.")
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(LOCK_SECONDS)
    except filelock.Timeout as error:
        holder = (folder / HOLDER).read_text()
        raise UserError(f"{folder} is in use by {holder}. Stop that, or choose another {argument}.") from error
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


def is_held(folder: Path) -> bool:
    """Whether some process is `holding` the folder.

    `filelock` can ask only by making the file and taking the lock for itself, which a read-only folder forbids and
    another reader would mistake for a run. This takes a shared lock for an instant, and only where a holder has left
    its name. A run that starts in that instant waits.
    """
    if url := copies.url_of(folder):
        return lease.is_leased(url)
    if not (folder / HOLDER).exists():
        return False
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # It is held; or this user or file system cannot ask, and the holder's name must be believed.
        return True
    return False


def read_table(file: Path, columns: Sequence[str], stride: int = 1) -> pd.DataFrame:
    """Every `stride`-th row of one of a finished run's CSV files, which must still have these columns."""
    require(file.is_file(), f"{file} is missing. {FINISH_AGAIN}")
    try:
        table = read_csv(file, stride)
    except ValueError as error:
        raise UserError(f"{file} is damaged or was edited ({brief(error)}). {FINISH_AGAIN}") from error
    lacking = [name for name in columns if name not in table]
    require(not lacking, f"{file} was edited, and lacks the column(s) {listing(lacking, 3)}. {FINISH_AGAIN}")
    return table


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The whole lines: a crash may have cut the last one short."""
    text = (run / METRICS).read_bytes() if (run / METRICS).exists() else b""
    lines = []
    for number, line in enumerate(text.split(b"\n")[:-1], 1):
        try:
            lines.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"Line {number} of {run / METRICS} is damaged. Delete that line.") from error
        require_keys(lines[-1], {"step": int}, run / METRICS, f"Delete line {number}.")
    return lines
