"""A linear probe on a backbone's features, scored on each source site after fitting it on the others."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdg_jax.config import Settings
from pdg_jax.data.checks import dataset_findings
from pdg_jax.data.dataset import Collection
from pdg_jax.data.findings import Finding, notes_of, settle
from pdg_jax.data.identity import numbered_alike, patient_ids
from pdg_jax.data.leaks import Side, scope_question
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.data.splits import named_domains
from pdg_jax.devices.hardware import choose_kernels
from pdg_jax.devices.mesh import Layout
from pdg_jax.errors import listing, require
from pdg_jax.files.progress import with_progress
from pdg_jax.inference.earlier_model import load_start
from pdg_jax.inference.frozen import FrozenBackbone
from pdg_jax.scoring.bootstrap import Resampled, interval_of_mean, resamples_for
from pdg_jax.scoring.folds import FOLDS, draw_folds
from pdg_jax.scoring.heads import FOR_EACH_CLASS, MOST_FOR_HEAD, Examples, fit_probe
from pdg_jax.scoring.paired import resample_together
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.table import PredictionTable

# Resampling fewer groups than this says little about other groups.
MIN_GROUPS = 5
NOT_FOR_RANKING = ("no_positive_class", "ids_recur")


@dataclass(frozen=True)
class SiteProbe:
    """The sources' images, and how they are left out. Every array has an entry for each row of `collection`."""

    settings: Settings
    collection: Collection
    # The rows of each site that is scored.
    sites: dict[str, np.ndarray]
    # For each fold, the rows that fit the probe and the rows that it predicts.
    folds: list[tuple[np.ndarray, np.ndarray]]
    notes: list[str]

    @classmethod
    def create(cls, settings: Settings) -> "SiteProbe":
        """`settings` have been through `with_inherited`. Raises if the data leave a question unanswered."""
        require(not settings.data.multilabel, "rank needs one label for each image. Name one in data.label_column.")
        collection, notes = _sources(settings)
        findings = _findings(collection, settings.seed)
        settle(findings)
        notes += notes_of(findings)
        rows, labels, metric = collection.manifest.rows, collection.labels, settings.train.metric
        space = collection.manifest.space
        require(
            metric != "kappa" or space.has_kappa,
            "train.metric=kappa needs the classes' order. List them from the lowest grade in data.classes.",
        )
        usable = np.flatnonzero(collection.readable)
        require(len(set(labels[usable])) > 1, "The source images are all of one class, so there is nothing to probe.")
        groups = collection.ties
        sites = {str(name): each.index.to_numpy() for name, each in rows.loc[usable].groupby("domain")}
        if len(sites) == 1:
            count = len(np.unique(groups[usable]))
            require(
                count >= FOLDS,
                f"The data have one source site with {count} image(s) or group(s). Cross-validation within it needs "
                f"{FOLDS} or more.",
            )
            drawn = draw_folds(labels[usable], groups[usable], seed=settings.seed)
            parts = [usable[drawn == fold] for fold in range(FOLDS)]
            notes.append(
                "The data have one source site, so none can be left out. The scores are from cross-validation within "
                "it, and do not show how a backbone transfers to another site. data.domain_column names sites."
            )
        else:
            needs_two = metric in ("auc", "kappa")
            if one_class := [name for name, own in sites.items() if needs_two and len(set(labels[own])) < 2]:
                sites = {name: own for name, own in sites.items() if name not in one_class}
                require(sites, f"Each source site has one class, so train.metric={metric} is undefined at all of them.")
                names = listing(one_class)
                notes.append(f"These sites have one class, and so no {metric}. They only fit the probe: {names}.")
            parts = list(sites.values())
        folds = [(usable[~np.isin(groups[usable], groups[part])], part) for part in parts]
        require(
            all(len(fitted) for fitted, _ in folds),
            "Once a site is left out with its groups and copies, no image is left to fit the probe. If the groups "
            "are not patients, lesions or slides, set data.group_column=''.",
        )
        unseen = sorted({label for fitted, part in folds for label in np.setdiff1d(labels[part], labels[fitted])})
        if unseen:
            names = listing(space.names[label] for label in unseen)
            notes.append(f"No probe can predict a class that only the left-out images have: {names}.")
        if few := [name for name, own in sites.items() if len(set(groups[own])) < MIN_GROUPS]:
            notes.append(f"These sites have under {MIN_GROUPS} groups, so the intervals are rough: {listing(few)}.")
        return cls(settings, collection, sites, folds, notes)

    def embed(self, backbone: str, layout: Layout) -> np.ndarray:
        """The features of the readable images, from one pass. The other rows are 0."""
        weights, _, earlier = load_start(dataclasses.replace(self.settings.model, pretrained=backbone))
        # All candidates must be scored on the same images, so those that one has trained on cannot be left out.
        if earlier and (seen := (earlier.seen.recognise(self.collection.keys).sides == Side.TRAINING).sum()):
            note = f"{backbone} trained on {seen:,} of these images or their patients, so its score is optimistic."
            self.notes.append(note)
        elif earlier:
            self.notes.append(f"{backbone} is a trained model. Its score is optimistic at any site that it trained on.")
        architecture, rows = weights.architecture, np.flatnonzero(self.collection.readable)
        frozen = FrozenBackbone(weights, choose_kernels(self.settings.runtime, layout, architecture), layout)
        features = np.zeros((len(self.collection.labels), architecture.feature_width), np.float32)
        features[rows] = frozen.features(self.collection.prepared.records, rows)
        require(np.isfinite(features).all(), "Its features are not finite.")
        return features

    def scores(self, features: np.ndarray) -> dict[str, PredictionTable]:
        """Each site's predictions, from probes that saw neither the site nor its groups."""
        labels, groups, space = self.collection.labels, self.collection.ties, self.collection.manifest.space
        c, balanced = self.settings.train.probe_c, self.settings.data.balance != "none"
        logits = np.zeros((len(labels), len(space)))
        examples = Examples(features, labels, self.collection.manifest.rows["domain"].to_numpy(), groups)
        for fitted, part in with_progress(self.folds, "Fitting probes", unit="probe"):
            head = fit_probe(examples.take(fitted), len(space), c, balanced)
            logits[part] = features[part].astype(np.float64) @ head["head.kernel"] + head["head.bias"]
        table = PredictionTable.of_logits(logits, space, labels=labels, groups=groups)
        return {name: table.take(own) for name, own in self.sites.items()}

    def resampled(self, tables: dict[str, PredictionTable]) -> list[Resampled]:
        """For each site. Every call draws the same resamples of its groups."""
        metric, count = self.settings.train.metric, resamples_for(sum(map(len, tables.values())))
        return [resample_together([table], metric, count, seed)[0] for seed, table in enumerate(tables.values())]


def tied_pairs(resampled: Sequence[list[Resampled]]) -> set[tuple[int, int]]:
    """The positions, in both orders, of the candidates whose paired difference has 0 in its 95% interval."""
    pairs = set()
    for first, second in itertools.combinations(range(len(resampled)), 2):
        interval = interval_of_mean(list(map(Resampled.minus, resampled[first], resampled[second])))
        if not interval or interval[0] <= 0 <= interval[1]:
            pairs |= {(first, second), (second, first)}
    return pairs


def _sources(settings: Settings) -> tuple[Collection, list[str]]:
    """The targets and a supplied test split are dropped from the manifest, before any image is opened."""
    manifest = read_manifest(settings.data)
    rows, notes = manifest.rows, []
    rows = rows[~rows["domain"].isin(named_domains(settings.data.target, manifest, "data.target"))]
    rows = rows[rows["split"] != "test"]
    require(len(rows), f"No source images are left. The domains are {listing(manifest.domains)}; check data.target.")
    most = max(MOST_FOR_HEAD, FOR_EACH_CLASS * rows["label"].nunique())
    if len(rows) > most:
        by_site = rows.groupby("domain").indices.values()
        each = max(most // len(by_site), 1)
        rows = rows.iloc[np.sort(np.concatenate([sample(own, each, settings.seed) for own in by_site]))]
        notes.append(f"The probe uses a sample of up to {each:,} images from each site.")
    sources = dataclasses.replace(manifest, rows=rows.reset_index(drop=True))
    return Collection.unchecked(sources, settings.data, settings.model.image_size), notes


def _findings(collection: Collection, seed: int) -> list[Finding]:
    """A run's findings, except those about validation and the threshold, which a ranking does not have."""
    manifest, data = collection.manifest, collection.config
    found = dataset_findings(collection.split(data, seed))
    found = [each for each in found if "validat" not in each.kind and each.kind not in NOT_FOR_RANKING]
    # Every site is held out in turn, so ids that recur at any two sites matter.
    open_scope = data.group_scope == "auto" and not data.benchmark
    alike = numbered_alike(patient_ids(manifest, "auto"), manifest.rows["domain"]) if open_scope else []
    return [*found, scope_question(alike, "another domain")] if alike else found
