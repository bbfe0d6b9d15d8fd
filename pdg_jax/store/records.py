"""The stored records in the current format, as types: of runs, results, bundles and checkpoints."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from pdg_jax.config import AUTO, Settings, flatten
from pdg_jax.data.images.formats.base import EACH_IMAGE
from pdg_jax.errors import UserError, require
from pdg_jax.files.storage import fingerprint
from pdg_jax.labels import LabelSpace
from pdg_jax.scoring.calibration import Calibration

Record = TypeVar("Record")
# One set of images' scores, and their 95% intervals, by the metric's name.
Block = dict[str, Any]
Intervals = dict[str, Any]


def convert(content: Any, kind: type[Record], file: Path, advice: str) -> Record:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{file} is damaged or was edited: {error}. {advice}") from error


def as_json(value: Any) -> Any:
    """As a JSON file would give it back, so with lists for tuples and Python's scalars for NumPy's."""
    return json.loads(msgspec.json.encode(value, enc_hook=lambda scalar: scalar.item()))


class PredictorRecord(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The stored fields of a `Predictor`. Defaults are left out of the file, so a new field changes no digest."""

    architecture: dict[str, Any]
    method: dict[str, Any] | None
    classes: tuple[str, ...]
    domains: tuple[str, ...]
    flips: str
    preprocess: str
    grades: bool = False
    group_rule: str = "mean"
    evaluation_mode: bool = False
    grey_range: str = EACH_IMAGE
    frame: int = AUTO
    draft_decoder: bool = True
    multilabel: bool = False
    members: int = 1

    @property
    def space(self) -> LabelSpace:
        return space_of(self)


def space_of(predictor: Any) -> LabelSpace:
    """Of a `PredictorRecord`, or of anything with its fields."""
    return LabelSpace.of(
        predictor.classes, "multilabel" if predictor.multilabel else "grades" if predictor.grades else "classes"
    )


def predictor_digest(predictor: dict[str, Any]) -> str:
    """Leaves out the method's name, because a user's file may move."""
    return fingerprint({key: value for key, value in flatten(predictor).items() if key != "method.name"})


def verify_predictor(content: dict[str, Any], file: Path, advice: str) -> None:
    unedited = content.get("predictor_digest") in (None, predictor_digest(content["predictor"]))
    require(unedited, f'The "predictor" of {file} was edited. {advice}')


class ModelTask(Struct, frozen=True, kw_only=True):
    """The config keys that travel with a model: what its labels mean, and how its tables are read."""

    path_column: str = "path"
    label_column: str = "label"
    domain_column: str = "domain"
    group_column: str = "group"
    split_column: str = "split"
    group_pattern: str = ""
    group_scope: str = "auto"
    label_map: tuple[str, ...] = ()
    multilabel: bool = False
    classes: str = ""
    # Blank unless the user named it, or the classes' names decide it.
    positive: str = ""
    group_rule: str = "auto"
    flips: str = "auto"
    # `train.sensitivity`, for the classes in `positive`. The others are `data` keys.
    sensitivity: float = 0.0

    def data_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.__struct_fields__ if key != "sensitivity"}


class Pin(Struct, frozen=True, omit_defaults=True):
    """A key that a run holds at `value`, although the command that began it now asks for something else."""

    key: str
    value: Any
    # It applies to a config that has these values, by dotted key.
    when: dict[str, Any]
    # For the user, to follow the name of the run or sweep.
    warning: str = ""


def pins_that_apply(pins: Iterable[Pin], before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Pin]:
    """For the config `now`, which continues `before`; both by dotted key. A key that has not changed needs no pin."""
    return [
        pin
        for pin in pins
        if all(now.get(key) == value for key, value in pin.when.items()) and before.get(pin.key) != now[pin.key]
    ]


class Fingerprints(Struct, frozen=True):
    data: str
    weights: str


class EarlierModelRecord(Struct, frozen=True):
    """In continued training: which of the scored images were not new to the model in `model.pretrained`."""

    notes: tuple[str, ...] = ()


class RunRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`config.json`. There the sections of `settings` are at the top level, so `["train"]["steps"]` finds a setting."""

    # With every `auto` resolved, as is `method`.
    settings: Settings
    method: dict[str, Any]
    # The config as it was given.
    requested: dict[str, Any]
    predictor: PredictorRecord
    training_images: dict[str, int]
    fingerprints: Fingerprints
    method_digest: str | None
    # About the run's own data.
    notes: tuple[str, ...]
    versions: dict[str, str] = {}
    # Why the run has its backbone, image size and length, where it chose them.
    choices: tuple[str, ...] = ()
    # As `Split.to_json` gives it. Without it, the split is drawn again from the seed.
    split: dict[str, Any] | None = None
    has_groups: bool | None = None
    earlier_model: EarlierModelRecord | None = None
    # The number of runs whose weights were averaged, if this is a soup.
    soup: int = 0
    # The number of folds, if this is their ensemble.
    folds: int = 0
    machines: tuple[dict[str, Any], ...] = ()

    # Only the upgrade sets the rest.
    pinned: tuple[Pin, ...] = ()
    # Notes that go with the model's scores on any data.
    caveats: tuple[str, ...] = ()
    # Why this run cannot be compared on equal terms with a new run of the same config.
    unlike_new_runs: str = ""
    positive_is_guessed: bool = False
    # The value of `data.levels` that reads a folder tree as the run did, where the default may not.
    folder_levels: str = ""
    first_decoder: bool = False

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config, shaped like `requested`."""
        return as_json(dataclasses.asdict(self.settings)) | {"method": self.method}

    @property
    def earlier_notes(self) -> tuple[str, ...]:
        return self.earlier_model.notes if self.earlier_model else ()

    @property
    def task(self) -> ModelTask:
        data, pinned = self.settings.data, {pin.key for pin in self.pinned}
        keys = {key: getattr(data, key) for key in ModelTask().data_keys()}
        # "mean" binds other data only if the user chose it. `auto` also gives it where no group's labels differ.
        chosen = self.requested["data"]["group_rule"] != "auto" and "data.group_rule" not in pinned
        if not (chosen or data.group_rule == "worst"):
            del keys["group_rule"]
        if "data.flips" in pinned:
            del keys["flips"]
        if self.positive_is_guessed:
            del keys["positive"]
        return ModelTask(**keys, sensitivity=self.settings.train.sensitivity)

    def to_json(self) -> dict[str, Any]:
        content = as_json(self)
        return content.pop("settings") | content


class SelectionRecord(Struct, frozen=True):
    best_step: int = 0
    best_score: float | None = None
    # The evaluations since the score last rose.
    stale: int = 0
    # SWAD's state, as `Valley.stored` gives it.
    valley: dict[str, Any] | None = None


class ProgressRecord(Struct, frozen=True):
    """Where a checkpoint's training loop stood."""

    selected_step: int
    finished: bool = False
    seconds: float = 0.0
    selection: SelectionRecord = SelectionRecord()
    # The steps at which the run has clustered.
    clusterings: tuple[str, ...] = ()
    # The last step's log line, if its validation is still to be done.
    provisional: dict[str, Any] | None = None


class CalibrationRecord(Struct, frozen=True, kw_only=True):
    # With several labels for an image, these two have an entry for each.
    temperature: float | list[float]
    threshold: float | list[float] | None
    distance_threshold: float | None
    # As `data.positive` takes them, and as a list.
    positive: str | None
    positive_classes: list[str]
    # None unless the classes are grades.
    grade_rule: str | None = None
    # Whose decision is the main result: the "image"'s or the "group"'s. None if no threshold decides the prediction.
    decision: str | None = None
    quality_floors: list[float] | None = None

    def restored(self, space: LabelSpace, **arrays: Any) -> Calibration:
        """`arrays` are the fields that only the calibration's own file has."""
        numbers = (self.temperature, self.threshold, self.quality_floors)
        temperature, threshold, floors = (np.array(each) if isinstance(each, list) else each for each in numbers)
        rules: dict[str, Any] = {
            "by_expected_grade": self.grade_rule == "expected",
            "by_threshold": self.decision is not None,
        }
        rules |= {"by_group": self.decision == "group", "farthest": self.distance_threshold, "quality_floors": floors}
        return Calibration(
            temperature, tuple(map(space.names.index, self.positive_classes)), threshold, **arrays | rules
        )


class Results(Struct, frozen=True, kw_only=True):
    """`results.json`, and what `evaluate` returns. A field that is None was not measured."""

    method: str
    selected_step: int
    metric: str
    validation: Block | None
    validation_domains: dict[str, Block]
    validation_intervals: Intervals | None
    validation_by_group: Block | None = None
    validation_intervals_by_group: Intervals | None = None
    # With `train.debias`: the score that selects, from logits that have their offsets.
    validation_with_offsets: float | None = None
    validation_kappa_by_grade_rule: dict[str, float | None] | None = None
    worst_validation_domain: dict[str, Any] | None = None
    targets: dict[str, Block]
    target_intervals: dict[str, Intervals]
    targets_by_group: dict[str, Block]
    target_intervals_by_group: dict[str, Intervals] = {}
    worst_target: dict[str, Any] | None = None
    calibration: CalibrationRecord
    # None if the scores by group follow no rule, so that their `n` is not the number of groups.
    group_rule: str | None = None
    skipped_images: int = 0
    leaks_removed: int | None = None
    leaks_kept: int | None = None
    notes: list[str] = []
    # From `evaluate --data`: the scores of images that the model has seen.
    not_new: dict[str, Block] | None = None
    # From `evaluate --by`: each column's subgroups.
    by: dict[str, dict[str, Block]] | None = None
    # Set by the upgrade where `notes` are not fit for a model card, which is handed to others. It is never written.
    card_notes: list[str] | None = None

    def to_json(self) -> dict[str, Any]:
        content = msgspec.structs.asdict(self) | {"calibration": msgspec.structs.asdict(self.calibration)}
        left_out = ["card_notes", *(key for key in ("not_new", "by") if content[key] is None)]
        return {key: value for key, value in content.items() if key not in left_out}


class BundleRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`bundle.json`. There the keys of `served` are at the top level."""

    # A copy of the classes, thresholds and so on, for programs that serve the graphs.
    served: dict[str, Any]
    selected_step: int
    predictor: PredictorRecord
    # As `Run.source_summary` gives it.
    source: dict[str, Any]
    task: ModelTask
    # A sentence, if `adapt` found the model unfit for its site.
    verdict: str | None = None
    sha256: dict[str, str]
    # Of the JAX that wrote the StableHLO graph, which other versions may be unable to read.
    jax_version: str = ""

    # Only the upgrade sets the rest.
    notes: tuple[str, ...] = ()
    first_decoder: bool = False
