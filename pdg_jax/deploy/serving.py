"""A bundle's whole decision without JAX, as its `decide.py` ends. It needs NumPy, Pillow and onnxruntime."""

import itertools
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pdg_jax.data.images.decoding import UnreadableImage, load
from pdg_jax.scoring.decision import NO_READABLE_IMAGE, UNREADABLE, Answers, Rule
from pdg_jax.scoring.quality import measure_quality, quality_faults

IMAGES_AT_ONCE = 16


class Decider:
    """By default, of the bundle that this file is in."""

    def __init__(self, folder: str | os.PathLike[str] = Path(__file__).parent) -> None:
        import onnxruntime

        about = self.about = json.loads(Path(folder, "bundle.json").read_text(encoding="utf-8"))
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        numbers = {key: about[key] for key in ("threshold", "set_thresholds", "quality_floors")}
        numbers |= {key: np.array(value) for key, value in numbers.items() if isinstance(value, list)}
        self.rule = Rule(
            positive=tuple(map(about["classes"].index, about["positive_classes"])),
            by_threshold=about["decision"] is not None,
            by_expected_grade=about["grade_rule"] == "expected",
            **numbers,
        )

    def decide(self, images: Iterable[Any], groups: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """A dictionary for each image, with the columns of `pdg-jax predict`; or with `groups`, for each of those.

        An image is a path, a file's bytes, a Pillow image or an array. One that cannot be read has only an `error`.
        """
        if isinstance(images, str | bytes | os.PathLike):
            raise TypeError("decide takes a list of images. Put a single image in one.")
        rows, remaining = list[dict[str, Any]](), enumerate(images)
        while batch := list(itertools.islice(remaining, IMAGES_AT_ONCE)):
            rows += self._decide_batch(batch)
        return rows if groups is None else self._by_group(rows, groups)

    def _decide_batch(self, batch: list[tuple[int, Any]]) -> list[dict[str, Any]]:
        about, size, errors = self.about, self.about["image_size"], [""] * len(batch)
        pixels = np.zeros((len(batch), size, size, 3), np.uint8)
        for at, (_, image) in enumerate(batch):
            try:
                pixels[at] = load(image, size, about["preprocess"])
            except UnreadableImage as error:
                errors[at] = str(error)
        names = [each.name for each in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(names, {"images": pixels}), strict=True))
        floors = self.rule.quality_floors
        faults = None if floors is None else quality_faults(measure_quality(pixels), floors)
        columns = self._columns(self.rule, self._answers(outputs["probabilities"].astype(float), faults))
        if "domain_weights" in outputs:
            columns |= zip((f"weight_{name}" for name in about["domains"]), outputs["domain_weights"].T, strict=True)
        if "distance" in outputs:
            columns |= {
                "distance": outputs["distance"],
                "unfamiliar": outputs["distance"] > about["distance_threshold"],
            }
        paths = [str(image if isinstance(image, str | os.PathLike) else index) for index, image in batch]
        return [
            {"path": path, **({} if error else row), "error": error}
            for path, row, error in zip(paths, _records(columns), errors, strict=True)
        ]

    def _answers(self, probabilities: np.ndarray, faults: np.ndarray | None) -> Answers:
        several = self.about["multilabel"]
        return Answers(
            probabilities, probabilities if several else self.rule.positive_probability(probabilities), faults
        )

    def _columns(self, rule: Rule, answers: Answers) -> dict[str, np.ndarray]:
        return rule.columns(answers, self.about["classes"], self.about["grade_rule"] is not None)

    def _by_group(self, images: list[dict[str, Any]], groups: Sequence[str]) -> list[dict[str, Any]]:
        """An image whose group is blank or None is a group of its own."""
        if self.about["group_rule"] == "none":
            raise ValueError("This model has no rule for pooling a group's images.")
        members: dict[Any, list[dict[str, Any]]] = {}
        for index, (group, image) in enumerate(zip(groups, images, strict=True)):
            members.setdefault((image["path"], index) if group in ("", None) else (str(group),), []).append(image)
        return [{"group": key[0], **self._pooled(own)} for key, own in members.items()]

    def _pooled(self, images: list[dict[str, Any]]) -> dict[str, Any]:
        about, rule, readable = self.about, self.rule, [each for each in images if not each["error"]]
        row: dict[str, Any] = {"images": len(images), "unreadable_images": len(images) - len(readable)}
        if about["distance_threshold"] is not None:
            row["unfamiliar_images"] = sum(each["unfamiliar"] for each in readable)
        if not readable:
            return row | {"error": NO_READABLE_IMAGE}
        counted, faults = readable, None
        if rule.quality_floors is not None:
            counted, faults = images, np.array([each.get("quality", UNREADABLE) for each in images], object)
        probabilities = np.array([[each.get(f"p_{name}", 0.0) for name in about["classes"]] for each in counted])
        one_group, severities = np.zeros(len(counted), int), np.array(about["severities"])
        pooled = rule.pooled(self._answers(probabilities, faults), one_group, about["group_rule"], severities)
        # The guarantee of a prediction set holds for single images only.
        return row | _records(self._columns(replace(rule, set_thresholds=None), pooled))[0] | {"error": ""}


def _records(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    return [
        dict(zip(columns, row, strict=True)) for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]
