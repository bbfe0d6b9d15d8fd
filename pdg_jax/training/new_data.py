"""Reading, splitting and checking a new run's data. In continued training, the earlier model's split is respected."""

from collections.abc import Iterator

from pdg_jax.config import Settings
from pdg_jax.data.checks import dataset_findings
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.findings import Finding
from pdg_jax.data.manifest import plain_domain
from pdg_jax.data.positive import rule_findings
from pdg_jax.data.prepare import Preparing, prepare
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.inference.earlier_model import EarlierModel, earlier_model
from pdg_jax.store.seen import CANNOT_TELL, NO_PATIENTS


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
    return dataset, [*findings, *_earlier_model_findings(earlier, dataset)]


def _earlier_model_findings(earlier: EarlierModel, dataset: Dataset) -> Iterator[Finding]:
    for name in dataset.parts.targets:
        if plain_domain(name) in map(plain_domain, earlier.sources):
            note = (
                f"{name} is held out here, but a domain of that name trained the earlier model, so it is no new site."
            )
            yield Finding("target_trained_earlier", 1, note, "", note=note)
    if not earlier.seen.complete:
        yield Finding("earlier_images_unknown", 1, CANNOT_TELL, "", note=CANNOT_TELL)
    elif not earlier.seen.knows_groups and (dataset.manifest.rows["group"] != "").any():
        advice = "Continue from the run, which has them."
        yield Finding("earlier_patients_unknown", 1, NO_PATIENTS, advice, note=NO_PATIENTS)
