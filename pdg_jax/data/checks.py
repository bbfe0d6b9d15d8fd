"""What may be wrong with a split data set: its contents, and how it was read and decoded."""

import dataclasses
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Collection, Dataset
from pdg_jax.data.findings import Finding, Outcome, counted
from pdg_jax.data.identity import numbered_alike, patient_ids
from pdg_jax.data.images.formats.base import EACH_IMAGE, FITTED, Trait, parse_range
from pdg_jax.data.leaks import IF_NOT_PATIENTS, scope_question
from pdg_jax.data.manifest import Manifest, indexed, loose_name, normalise_name, waive_questions
from pdg_jax.data.positive import positive_by_name
from pdg_jax.data.prepare import Prepared
from pdg_jax.data.readers.labels import map_key, parse_map
from pdg_jax.data.readers.naming import NO_LABEL, has_pair, split_name, split_names
from pdg_jax.data.splits import joined, named_domains
from pdg_jax.errors import listing
from pdg_jax.labels import LabelSpace, all_numbers

# Knowing the domain must lift balanced accuracy this far above chance to be called a shortcut.
SHORTCUT_MARGIN = 0.1
# The first always separate labels. The weak ones do so only between names that are classes on their own.
SEPARATORS, WEAK_SEPARATORS = ("|", ";"), (",", "+", "/", "&", " and ", " ")
# `T1+C` is one kind of scan, with a contrast agent.
WITH_CONTRAST = re.compile(r".+\+ ?(c|ce|gd|contrast)")
# A long id that Excel has rounded, perhaps after its source's name.
SHORTENED_ID = re.compile(r"(.*[/ ])?\d([.,]\d+)?e\+\d\d")
# Validation is called small below this share of the images that `data.validation_fraction` asks for.
ENOUGH_VALIDATION = 0.25
# A message spells out a whole label map for at most this many classes.
MAX_IN_A_MAP = 40
# Each is printed after a count.
DESCRIPTIONS = {
    Trait.WINDOWED: "DICOM image(s) are shown through their own window or table",
    Trait.STRETCHED: "image(s) are stretched from their darkest to their brightest value",
    Trait.INVERTED: "DICOM image(s) are inverted, as their tags say",
    Trait.SEVERAL_FRAMES: "file(s) hold several frames, of which only the one that data.frame names is used",
    Trait.FAULTY_TAGS: "DICOM file(s) have an invalid window or slope, which is ignored, or disagree about inversion",
    Trait.BLANK: "image(s) are of one colour all over",
}
ADVICE = {
    Trait.SEVERAL_FRAMES: (Outcome.FIXED, ""),
    Trait.FAULTY_TAGS: (Outcome.FIXED, "Look at them on audit's page. Correct the tags of any that look wrong."),
    Trait.BLANK: (Outcome.FACT, "They show the model nothing. Remove them or, for DICOM, correct their window."),
}
# A ratio of brightness that suggests another bit depth: two more bits make values four times as large.
OTHER_DEPTH = 3.5


def roles(dataset: Dataset) -> pd.DataFrame:
    """The rows that a run uses, each with its `role`: training, validation or target."""
    role = np.full(len(dataset.labels), "", object)
    parts = dataset.parts
    for name, part in (("training", parts.train), ("validation", parts.validation), ("target", parts.targets)):
        role[joined(part)] = name
    return dataset.manifest.rows.assign(role=role)[role != ""]


def by_label(rows: pd.DataFrame, space: LabelSpace) -> pd.DataFrame:
    """An image's row once for each label that it has, with that `label`. With one class each, these are `rows`."""
    names = space.names_in(rows["label"])
    return rows.loc[names.index].assign(label=names.to_numpy())


def dataset_findings(dataset: Dataset) -> list[Finding]:
    rows, config, space = roles(dataset), dataset.config, dataset.manifest.space
    recurring = list(_recurring_ids(dataset))
    return [
        *dataset.unreadable_findings(),
        *(Finding("benchmark", 1, note, "", note=note) for note in dataset.manifest.notes),
        *reading_findings(dataset),
        *decoding_findings(dataset),
        # The leak gate's counts mean nothing until it is known whether recurring ids are the same patients.
        *(recurring or dataset.parts.findings),
        *_copies_with_two_labels(dataset.manifest.rows, pd.Series(dataset.copies.upright_sets)),
        *_missing_classes(by_label(rows, space), space.names),
        *([] if space.multilabel else _shortcut(rows[rows["role"] == "training"])),
        *([] if space.multilabel else _unnamed_positive(space.names, config)),
    ]


def _recurring_ids(dataset: Dataset) -> Iterator[Finding]:
    """Ids that recur among the source domains do no harm. In a scored domain, the leak gate would remove them all."""
    manifest, config = dataset.manifest, dataset.config
    if config.group_scope == "auto" and not config.benchmark and config.infer_roles:
        alike = numbered_alike(patient_ids(manifest, "auto"), manifest.rows["domain"])
        if scored := [name for name in alike if name not in dataset.sources]:
            yield scope_question(scored, "another domain")


def _copies_with_two_labels(rows: pd.DataFrame, copies: pd.Series) -> Iterator[Finding]:
    mixed = rows["label"].groupby(copies).transform("nunique") > 1
    if mixed.any():
        message = f"{mixed.sum():,} images are copies of an image that has another label."
        examples = rows["path"][mixed].groupby(copies[mixed]).agg(list).tolist()
        advice = "Look at them, and correct or remove the wrong ones."
        yield Finding("copies_across_labels", int(mixed.sum()), message, advice, examples, note=message)


def _unnamed_positive(classes: tuple[str, ...], config: DataConfig) -> Iterator[Finding]:
    if len(classes) == 2 and not config.positive and not positive_by_name(classes):
        message = "No class is known to be the positive one, so there is no threshold, sensitivity or specificity."
        advice = f"For those, add --config.data.positive={classes[0]} or --config.data.positive={classes[1]}."
        yield Finding("no_positive_class", 1, message, advice, outcome=Outcome.FIXED, note=message)


def _missing_classes(rows: pd.DataFrame, classes: tuple[str, ...]) -> Iterator[Finding]:
    counts = pd.crosstab(rows["domain"].to_numpy(), rows["label"].to_numpy()).reindex(columns=classes, fill_value=0)
    gaps = {domain: row.index[row == 0].tolist() for domain, row in counts.iterrows() if not row.all()}
    if gaps:
        described = listing((f"{domain} has no {listing(absent, 4)}" for domain, absent in gaps.items()), 4, "; ")
        message = f"Some classes are missing from a domain: {described}."
        covered = "Scores cover the classes that a domain has."
        advice = f"Check their spelling; data.label_map merges a table's labels. {covered}"
        count, examples = sum(map(len, gaps.values())), [[domain, *absent] for domain, absent in gaps.items()]
        yield Finding("class_missing_from_domain", count, message, advice, examples, note=f"{message} {covered}")
    untrained = sorted(set(classes) - set(rows["label"][rows["role"] == "training"]))
    if untrained:
        message = f"No training image is of the class {listing(untrained)}."
        advice = "The model cannot predict it. Add images, or drop it."
        yield Finding("class_not_trained", len(untrained), message, advice, note=message)


def domain_alone(rows: pd.DataFrame) -> dict[str, float]:
    """The best scores that a guess from the domain alone can reach on these rows, beside those of a constant guess."""
    counts = pd.crosstab(rows["domain"], rows["label"]).to_numpy()
    return {
        "accuracy": float(counts.max(1).sum() / counts.sum()),
        "majority_rate": float(counts.sum(0).max() / counts.sum()),
        "balanced_accuracy": float((counts / counts.sum(0)).max(1).sum() / counts.shape[1]),
        "chance": 1 / counts.shape[1],
    }


def _shortcut(rows: pd.DataFrame) -> Iterator[Finding]:
    scores = domain_alone(rows)
    score, chance = scores["balanced_accuracy"], scores["chance"]
    if score > chance + SHORTCUT_MARGIN:
        message = f"The domain alone predicts the training label: balanced accuracy {score:.0%}, chance {chance:.0%}."
        advice = "A model can learn the site instead. train.debias counters that. Trust only held-out sites' scores."
        note = f"{message} Pooled validation scores may be inflated by that."
        yield Finding("domain_predicts_label", len(rows), message, advice, note=note)


def reading_findings(dataset: Dataset) -> list[Finding]:
    manifest, config = dataset.manifest, dataset.config
    findings = [
        *manifest.findings,
        *(_misspelt_labels if config.multilabel else _doubtful_classes)(manifest, config),
        *_near_domains(manifest, config),
        *group_findings(manifest.rows["group"].unique()),
        *_domains_named_for_splits(dataset),
        *_validation(dataset),
    ]
    return list(waive_questions(findings, config))


def near_spellings(names: Iterable[str], role: str) -> Iterator[Finding]:
    """Names that may or may not be one: patients 007 and 7 can be two people, or one whom a spreadsheet shortened."""
    alike = indexed(filter(None, names), lambda name: [loose_name(name, role)])
    if sets := sorted(sorted(each) for each in alike.values() if len(each) > 1):
        examples = listing((" and ".join(map(repr, each)) for each in sets), 4, "; ")
        message = f"Some {role}s differ only by a leading zero, a full stop or a dash"
        note = f"{message}, and count as different ones" + (" that stay on one side." if role == "group" else ".")
        advice = "If they are the same, spell them alike."
        yield Finding(f"near_same_{role}s", len(sets), f"{message}: {examples}.", advice, sets, note=note)


def _doubtful_classes(manifest: Manifest, config: DataConfig) -> Iterator[Finding]:
    """Labels that may not be real classes. Those that `data.classes` or a label map names are intended."""
    classes = manifest.classes
    maps = (config.label_map, *(source.label_map for source in config.sources))
    intended = {normalise_name(name) for each in maps for name in parse_map(each).values()}
    doubtful = [name for name in classes if normalise_name(name) not in intended and not config.classes]

    def key(changes: dict[str, str]) -> str:
        if len(classes) > MAX_IN_A_MAP:
            return f"data.label_map with every class, as in {listing(map('='.join, changes.items()), 2, ',')}"
        return map_key(config.label_map, classes, changes)

    def question(finding: Finding, purpose: str, changes: dict[str, str]) -> Finding:
        advice = f"{purpose}, set {key(changes)}; to keep the classes as they are, {key({x: x for x in changes})}."
        return dataclasses.replace(finding, advice=advice, outcome=Outcome.QUESTION, note="")

    for found in near_spellings(classes, "label"):
        if changes := {name: each[0] for each in found.examples if set(each) & set(doubtful) for name in each}:
            yield question(found, "To merge them", changes)
    # `4a` beside `4b` is a grade, as in BI-RADS. One alone may be a slip.
    lettered = [name for name in classes if re.fullmatch(r"\d+[a-d]", normalise_name(name))]
    grades = [name for name in lettered if sum(each[:-1] == name[:-1] for each in lettered) > 1]
    words = [name for name in classes if not all_numbers([name]) and name not in grades]
    among_numbers = len(words) < len(classes) - len(words)
    odd = [name for name in doubtful if name in words and (among_numbers or NO_LABEL.fullmatch(normalise_name(name)))]
    tests = [name for name in doubtful if split_name(name) == ("test", "")]
    for found in (
        *counted("odd_label", odd, f"class(es) may be a missing or mistyped label: {listing(map(repr, odd))}.", ""),
        *counted("split_as_class", tests, f"class(es) are named like a test split: {listing(tests)}.", ""),
        *multi_label_classes(classes),
    ):
        if changes := {name: "" for (name,) in found.examples if name in doubtful}:
            yield question(found, f"{found.advice} To leave out their images".strip(), changes)


def _misspelt_labels(manifest: Manifest, config: DataConfig) -> Iterator[Finding]:
    """Among the names in a cell of several labels. Their map need list only those that it renames."""
    intended = {normalise_name(name) for name in parse_map(config.label_map).values()}
    for found in near_spellings(manifest.classes if manifest.lists_every_label else (), "label"):
        if sets := [each for each in found.examples if not intended.issuperset(map(normalise_name, each))]:
            merged = shlex.quote(",".join([*config.label_map, *(f"{name}={x[0]}" for x in sets for name in x[1:])]))
            advice = f"To merge them, set data.label_map={merged}; to keep them apart, map each to itself."
            yield dataclasses.replace(found, advice=advice, outcome=Outcome.QUESTION, note="")


def _near_domains(manifest: Manifest, config: DataConfig) -> Iterator[Finding]:
    """Two spellings of a site matter if one is held out and the other is trained on."""
    for found in near_spellings(manifest.domains, "domain"):
        for key in ("target", "validation_domains"):
            held_out = named_domains(getattr(config, key), manifest, f"data.{key}")
            twins = [name for each in found.examples if set(each) & set(held_out) for name in each]
            if set(twins) - set(held_out):
                names = shlex.quote(",".join(dict.fromkeys(held_out + twins)))
                advice = f"If they are one site, hold out all of it with data.{key}={names}. If not, rename one."
                found = dataclasses.replace(found, advice=advice, outcome=Outcome.QUESTION)
        yield found


def group_findings(names: Iterable[str]) -> list[Finding]:
    """About ids that may separate one patient's images, or pool several patients'."""
    names = list(names)
    shortened = [name for name in names if SHORTENED_ID.fullmatch(normalise_name(name))]
    message = f"id(s) seem to be shortened by a spreadsheet, which pools patients: {listing(map(repr, shortened), 3)}."
    advice = "Export that column as text, name another with data.group_column, or set data.group_column=''."
    return [*near_spellings(names, "group"), *counted("shortened_ids", shortened, message, advice, Outcome.QUESTION)]


def multi_label_classes(classes: Iterable[str]) -> Iterator[Finding]:
    """Classes such as `Edema|Mass`, which come from a table that lists all of an image's labels in one cell."""
    bare = {name: normalise_name(re.sub(r"""[][{}"']""", "", name)) for name in classes}
    alone = set(bare.values())
    left = {name: text for name, text in bare.items() if not (x := WITH_CONTRAST.fullmatch(text)) or x[1] in alone}
    for separator in (*SEPARATORS, *WEAK_SEPARATORS):
        parts = {name: [each.strip() for each in text.split(separator) if each.strip()] for name, text in left.items()}
        # `non melanoma` beside `melanoma` is one label, so a space needs a class on every side.
        enough = all if separator == " " else any
        combined = [
            name
            for name, each in parts.items()
            if len(each) > 1 and (separator in SEPARATORS or enough(part in alone for part in each))
        ]
        examples = listing(map(repr, combined), 4)
        message = f"label(s) seem to list several findings with the separator {separator!r}: {examples}."
        advice = "To train on all of an image's findings, set data.multilabel=True; or map each to one class."
        yield from counted("several_findings", combined, message, advice)
        for name in combined:
            del left[name]


def _domains_named_for_splits(dataset: Dataset) -> list[Finding]:
    config, rows = dataset.config, dataset.manifest.rows
    named = split_names(dataset.manifest.domains)
    domains = [name for name in dataset.sources if name in named and named[name].split != "train"]
    # Such a name may be a mere word, as in `test_bench`, or the config may have dealt with it.
    intended = not config.split_column or config.levels or set(named) - set(dataset.sources)
    unsplit = set(rows["domain"][rows["split"] == ""].unique())
    doubtful = [name for name in domains if name in unsplit and (not named[name].rest or has_pair(named))]
    keys = {"target": config.target.split(","), "validation_domains": config.validation_domains.split(",")}
    for name in domains:
        keys["target" if named[name].split == "test" else "validation_domains"].append(name)
    held_out = [f"data.{key}={shlex.quote(','.join(filter(None, names)))}" for key, names in keys.items() if any(names)]
    message = f"domain(s) are named like a validation or test split, but are trained on: {listing(domains)}."
    advice = f"To hold them out, set {' and '.join(held_out)}; to train on them, data.split_column=''."
    note = "domain(s) that are named like a validation or test split are among the sources."
    outcome = Outcome.QUESTION if doubtful and not intended else Outcome.FACT
    return counted("split_as_domain", domains, message, advice, outcome, note)


def _validation(dataset: Dataset) -> Iterator[Finding]:
    rows, fraction = dataset.manifest.rows, dataset.parts.drawn_fraction
    validation, training = rows.iloc[dataset.validation_rows], rows.iloc[dataset.train_rows]
    total, names_in = len(training) + len(validation), dataset.manifest.space.names_in
    if validation.empty:
        cause, fix = _why_validation_is_small(training, fraction)
        note = f"None of the {total:,} source images is in validation, so no step is selected and nothing is calibrated"
        if fraction:
            fix += " To train without validation, set data.validation_fraction=0."
        outcome = Outcome.QUESTION if fraction else Outcome.FACT
        yield Finding("no_validation", total, f"{note}: {cause}.", fix, outcome=outcome, note=f"{note}.")
    elif len(validation) < ENOUGH_VALIDATION * fraction * total:
        cause, fix = _why_validation_is_small(training, fraction)
        note = f"Only {len(validation):,} of the {total:,} source images are in validation"
        yield Finding("little_validation", len(validation), f"{note}: {cause}.", fix, note=f"{note}.")
    elif absent := sorted(set(names_in(training["label"]).unique()) - set(names_in(validation["label"]).unique())):
        note = f"No validation image is of the class {listing(absent)}, so selection and calibration do not see it."
        advice = "Add images of it from more patients, or raise data.validation_fraction."
        yield Finding("class_not_validated", len(absent), note, advice, [[name] for name in absent], note=note)


def _why_validation_is_small(training: pd.DataFrame, fraction: float) -> tuple[str, str]:
    if not fraction:
        return "data.validation_fraction is 0, or the given validation images are not usable", "Set it to 0.2."
    cells = training.groupby(["domain", "label"]).size()
    if cells.median() * fraction <= 0.5:
        cause = f"each domain gives {fraction:.0%} of a class, and typically has only {cells.median():.0f} image(s)"
        return cause, "Set data.validation_domains, raise data.validation_fraction, or set data.domain_column=''."
    cause = f"a group, or a set of identical files, stays on one side, and they are too large to make up {fraction:.0%}"
    fix = "Otherwise set data.validation_domains, or raise data.validation_fraction."
    return cause, f"{IF_NOT_PATIENTS} {fix}"


def sentences(counts: Mapping[Trait, int], grey_range: str) -> dict[Trait, str]:
    """One for each trait that some image has."""
    words = dict(DESCRIPTIONS)
    if grey_range != EACH_IMAGE:
        low, high = parse_range(grey_range)
        words[Trait.STRETCHED] = f"image(s) are stretched over one range, in which {low:g} is black and {high:g} white"
    return {trait: f"{counts[trait]:,} {words[trait]}." for trait in words if trait in counts}


def descriptions(prepared: Prepared) -> dict[Trait, str]:
    return sentences({trait: len(rows) for trait, rows in prepared.traits.items()}, prepared.grey_range)


def decoding_summary(collection: Collection) -> list[str]:
    """Sentences on the documented rules that applied."""
    return [sentence for trait, sentence in descriptions(collection.prepared).items() if trait not in ADVICE]


def decoding_findings(collection: Collection) -> Iterator[Finding]:
    prepared = collection.prepared
    for trait, sentence in descriptions(prepared).items():
        rows = prepared.traits[trait]
        examples = [[path] for path in collection.manifest.rows["path"][rows]]
        if trait in ADVICE:
            outcome, advice = ADVICE[trait]
            yield Finding(trait.value, len(rows), sentence, advice, examples, outcome, note=sentence)
        elif trait == Trait.STRETCHED and prepared.grey_range == EACH_IMAGE:
            advice = "If their levels matter, give one range for all, as in --config.data.grey_range=0,4095"
            note = f"{sentence} The model cannot compare their levels."
            yield Finding(trait.value, len(rows), sentence, advice, examples, Outcome.FIXED, note)
    if prepared.grey_range.startswith(FITTED):
        yield from _other_depths(collection)


def _other_depths(collection: Collection) -> Iterator[Finding]:
    """A site whose brightest image is far darker than another's typical one may store fewer bits."""
    low, high = parse_range(collection.prepared.grey_range)
    brightest = pd.Series(collection.prepared.levels[:, 1] - low).dropna()
    sites = brightest.groupby(collection.manifest.rows["domain"]).agg(["max", "median"])
    if len(sites) < 2:
        return
    dark, bright = sites["max"].idxmin(), sites["median"].idxmax()
    if OTHER_DEPTH * sites.at[dark, "max"] < sites.at[bright, "median"]:
        end, usual = sites.at[dark, "max"] + low, sites.at[bright, "median"] + low
        message = f"The sites may differ in bit depth: {dark} ends at {end:g}, and {bright} usually reaches {usual:g}."
        advice = f"If so, set --config.data.grey_range={EACH_IMAGE}; if not, --config.data.grey_range={low:g},{high:g}"
        yield Finding("bit_depths", len(sites), message, advice, outcome=Outcome.QUESTION)
