"""Earlier releases' runs, results, checkpoints, bundles and sweeps, in the current form."""

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pdg_jax.config import AUTO, flatten
from pdg_jax.data.manifest import ONLY_DOMAIN
from pdg_jax.data.positive import positive_by_name
from pdg_jax.errors import UserError
from pdg_jax.files.storage import read_json, require_keys
from pdg_jax.store.records import Pin, PredictorRecord, ProgressRecord, RunRecord, SelectionRecord, convert

# The next two tables give, for each key, the value that earlier runs had, and the default that has replaced it.
ADDED_KEYS: dict[str, tuple[Any, Any]] = {
    "data.infer_roles": (False, True),
    "data.draw_by_content": (False, True),
    "data.remove_leaks": (False, True),
    "data.draft_decoder": (True, False),
    "data.crop": ("square", "auto"),
    "data.grey_range": ("each_image", "auto"),
    "data.frame": (0, AUTO),
    "data.group_rule": ("mean", "auto"),
}
# As ADDED_KEYS, for those that a run of version 4 may lack.
LATER_KEYS: dict[str, tuple[Any, Any]] = {
    "train.probe_images": (0, AUTO),
    "train.debias": ("off", "auto"),
    "train.decision": ("likeliest", "threshold"),
    "data.check_quality": (False, True),
    **{
        f"data.{name}": (value, value)
        for name, value in (("confounders", ""), ("multilabel", False), ("folds", 0), ("fold", 0))
    },
}
CHANGED_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "data.preprocess": ("none", "auto"),
    "model.image_size": (224, AUTO),
    "train.probe_c": (0.01, AUTO),
    "method.cluster_epochs": ([0, 5], [0]),
}
PRESET_FLIPS = {"domainbed": "horizontal", "trivial": "horizontal", "medical": "both", "gentle": "both", "none": "none"}
NO_GATE = "began before method.gate existed, and stays without. For a gate, use another --workdir."
NO_ERRATA = "was begun by an earlier release, so it goes without Messidor-1's errata."


def implied_keys(config: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, like `config`: what a release did before it had a key for it."""
    implied = {key: former for key, (former, _) in (ADDED_KEYS | LATER_KEYS).items()}
    implied |= {"data.flips": PRESET_FLIPS.get(config.get("data.augmentation", ""), "none"), "data.errata": False}
    gate = {"method.gate": False} if "method.adapted_loss" in config else {}
    return implied | {"optim.name": "adamw", "optim.momentum": 0.9} | gate


def former_defaults(requested: dict[str, Any]) -> tuple[Pin, ...]:
    """The pins of a run that began before the defaults changed, or that has joined a sweep of such runs."""
    config = flatten(requested)
    if config["data.infer_roles"]:
        return ()
    changed = (ADDED_KEYS | LATER_KEYS | CHANGED_DEFAULTS).items()
    return (
        *(
            Pin(key, former, {key: default})
            for key, (former, default) in changed
            if config.get(key, former) == former != default
        ),
        # One for each preset, because a sweep's new runs take these pins and may have another.
        *(Pin("data.flips", to, {"data.flips": "auto", "data.augmentation": of}) for of, to in PRESET_FLIPS.items()),
    )


def run_record(stored: dict[str, Any], file: Path, advice: str) -> dict[str, Any]:
    if stored["format_version"] < 4:
        return _run_before_version_4(stored, file, advice)
    return _run_of_version_4(stored) if stored["format_version"] == 4 else stored


def _run_before_version_4(stored: dict[str, Any], file: Path, advice: str) -> dict[str, Any]:
    require_keys(stored, {"training_images": dict, "optim": dict}, file, advice)
    record: dict[str, Any] = {"method_digest": None, "notes": []} | copy.deepcopy(stored)
    requested, data, train = record["requested"], record["data"], record["train"]
    asked, predictor = flatten(requested), convert(record["predictor"], PredictorRecord, file, advice)
    for key, value in implied_keys(asked).items():
        section, name = key.split(".")
        for config in (record, requested):
            config.setdefault(section, {}).setdefault(name, value)

    pinned, caveats = list(former_defaults(requested)), []
    if "method.adapted_loss" in asked and "method.gate" not in asked:
        pinned.append(Pin("method.gate", False, {"method.gate": True}, NO_GATE))
    if "data.errata" not in asked:
        warning = NO_ERRATA if data["benchmark"] == "retinopathy" else ""
        pinned.append(Pin("data.errata", False, {"data.errata": True}, warning))
        caveats += [f"This run {warning}"] if warning else []
    guessed = not data["infer_roles"] and not asked["data.positive"]
    by_name = [predictor.classes[index] for index in positive_by_name(predictor.classes)]
    if guessed and data["positive"] and by_name != [data["positive"]]:
        caveats.append(
            f"Sensitivity and the threshold are for {data['positive']}, only because it sorts last. Nobody named it as "
            "the positive class. If another class is, give --config.data.positive=CLASS to adapt."
        )
    if train["metric"] == "kappa" and not predictor.space.has_kappa:
        caveats.append(
            "This run is selected by a kappa that takes its classes in alphabetical order, so that kappa is not shown. "
            "To select by the true one, train again with data.classes."
        )
    record |= {"pinned": pinned, "caveats": caveats, "positive_is_guessed": guessed}
    return record if "reading_rules" in record else record | _of_first_release(record)


def _run_of_version_4(stored: dict[str, Any]) -> dict[str, Any]:
    record, asked, pinned = copy.deepcopy(stored), flatten(stored["requested"]), list(stored.get("pinned", ()))
    for key, (former, default) in LATER_KEYS.items():
        if key not in asked:
            section, name = key.split(".")
            record[section][name] = record["requested"][section][name] = former
            pinned += [Pin(key, former, {key: default})] if former != default else []
    return record | {"pinned": pinned}


def _of_first_release(record: dict[str, Any]) -> dict[str, Any]:
    levels = "class" if list(record["training_images"]) == [ONLY_DOMAIN] else "domain/class"
    fields, train = {"first_decoder": True, "folder_levels": levels}, record["train"]
    selects_average = (train["average"], train["select"]) == ("moving", "validation")
    if selects_average and record["requested"]["train"]["eval_every"] == AUTO:
        fields["unlike_new_runs"] = (
            "Its runs of an earlier release kept the best of several evaluations, even one from before averaging "
            "began; new runs do not."
        )
    return fields


def results(stored: dict[str, Any], record: RunRecord) -> dict[str, Any]:
    """results.json has no version, and may be older than a record that was written again when the data moved."""
    positive, notes = stored["calibration"].get("positive"), list(record.caveats)
    upgraded = stored | {"calibration": {"positive_classes": [positive] if positive else []} | stored["calibration"]}
    if not record.predictor.space.has_kappa:
        upgraded = _without_kappa(upgraded)
    if "group_rule" not in stored and stored.get("targets_by_group"):
        notes.append("This older run counted a group once for each of its labels. evaluate counts it once.")
    upgraded["notes"] = list(dict.fromkeys([*stored["notes"], *notes]))
    if "leaks_kept" in stored:
        return upgraded
    # Its own notes may name files and groups, so the model card gives only their number.
    if own := [note for note in stored["notes"] if note not in (*record.earlier_notes, *notes)]:
        notes.append(f"The run's results.json has {len(own)} note(s) on its data. Ask for them before you trust it.")
    if stored.get("targets"):
        notes.append(
            "This older run did not keep copies of its training images, or their patients, out of the targets. If "
            "there were any, the scores are optimistic."
        )
    return upgraded | {"card_notes": [*record.earlier_notes, *notes]}


def _without_kappa(part: Any) -> Any:
    """The first release took kappa over any classes, in alphabetical order."""
    if not isinstance(part, dict):
        return part
    return {
        key: None if key == "kappa" and not isinstance(value, dict) else _without_kappa(value)
        for key, value in part.items()
    }


def bundle_record(stored: dict[str, Any], file: Path, advice: str) -> dict[str, Any]:
    """Only the first release's bundles have no digests."""
    if stored["format_version"] >= 4:
        return stored
    source, task = stored.get("source") or {}, stored.get("task") or {}
    require_keys({"source": source, "task": task}, {"source": dict, "task": dict}, file, advice)
    if source.get("named_positive"):
        task = {"positive": stored.get("positive") or "", "sensitivity": source.get("sensitivity") or 0} | task
    record = stored | {"source": source, "task": task, "first_decoder": "sha256" not in stored}
    record.setdefault("sha256", {})
    if not source:
        record["notes"] = ["This older bundle does not know its run's metric, sensitivity or answers on validation."]
    predictor = convert(stored["predictor"], PredictorRecord, file, advice)
    if predictor.draft_decoder and stored.get("preprocess") == predictor.preprocess:
        # The bundle's own preprocess.py is the earlier decoder, so its recipe has no word for that.
        del record["preprocess"]
    return record


def seen_at_site(bundle: Path) -> dict[str, np.ndarray]:
    """Before seen.safetensors, `adapt` listed the files that it had fitted on in a site.json inside the bundle."""
    file = bundle / "site.json"
    if not file.is_file():
        return {}
    try:
        return {"site": np.array([int(key, 16) for key in read_json(file)["fitted_on"]], np.uint64)}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{file} is damaged or was edited. Restore it, or adapt the first model.") from error


def progress(stored: ProgressRecord, first_candidate: int) -> ProgressRecord:
    """Version 1 could select weights from before a moving average began."""
    too_early = 0 < stored.selection.best_step < first_candidate
    return msgspec.structs.replace(stored, selection=SelectionRecord()) if too_early else stored


def state_without_digests(stored: dict[str, np.ndarray], names: Iterable[str]) -> dict[str, np.ndarray]:
    """Version 1 kept Flax's other variables among the parameters, and a frozen variable had no average."""
    former = {name: name if name in stored else re.sub(r"^(variables|average)\.", "params.", name) for name in names}
    return {name: stored[each] for name, each in former.items() if each in stored}
