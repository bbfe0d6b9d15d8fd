"""Reading, splitting and checking a new run's data. In continued training, the earlier model's split is respected."""

import dataclasses
from collections.abc import Iterator

from pdg_jax.config import Settings
from pdg_jax.data.checks import dataset_findings
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.findings import Finding
from pdg_jax.data.leaks import Side
from pdg_jax.data.manifest import plain_domain
from pdg_jax.data.positive import rule_findings
from pdg_jax.data.prepare import Preparing, prepare
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.inference.earlier_model import EarlierModel, earlier_model


def new_dataset(settings: Settings, preparing: Preparing = prepare) -> tuple[Dataset, list[Finding]]:
    """`settings` have been through `with_inherited`. The caller settles the findings."""
    data, earlier = settings.data, earlier_model(settings.model)
    collection = Collection.unchecked(read_manifest(data), data, settings.model.image_size, preparing)
    if not earlier:
        dataset = collection.split(data, settings.seed)
        return dataset, [*dataset_findings(dataset), *rule_findings(data, dataset.manifest)]
    known = earlier.seen.recognise(collection.keys)
    dataset = collection.split(data, settings.seed, known.sides)
    findings = [*known.questions, *dataset_findings(dataset), *rule_findings(data, dataset.manifest)]
    if (known.sides[dataset.train_rows] == Side.TRAINING).mean() > 1 - data.validation_fraction:
        findings = list(map(_nothing_new_to_validate, findings))
    return dataset, [*findings, *_earlier_model_findings(earlier, dataset)]


def _earlier_model_findings(earlier: EarlierModel, dataset: Dataset) -> Iterator[Finding]:
    for name in dataset.parts.targets:
        if plain_domain(name) in map(plain_domain, earlier.sources):
            note = (
                f"{name} is held out here, but a domain of that name trained the earlier model, so it is no new site."
            )
            yield Finding("target_trained_earlier", 1, note, "", note=note)
    yield from earlier.seen.blind_spots(dataset.manifest.rows["group"])


def _nothing_new_to_validate(finding: Finding) -> Finding:
    """The true cause of a lack of validation images, where the earlier model trained on nearly all the sources."""
    if finding.kind not in ("no_validation", "little_validation"):
        return finding
    cause = "An image cannot validate if it, or its patient, trained the earlier model, as nearly all of these did."
    advice = "Add images of other patients, or set data.validation_fraction=0."
    return dataclasses.replace(finding, message=f"{finding.note} {cause}", advice=advice)
