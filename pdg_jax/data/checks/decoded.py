"""What decoding did to the images, and what it had to guess or drop."""

from collections.abc import Iterator, Mapping

import pandas as pd

from pdg_jax.data.dataset import Collection
from pdg_jax.data.findings import Finding, Outcome
from pdg_jax.data.images.decoding import EACH_IMAGE, FITTED, Trait, parse_range
from pdg_jax.data.prepare import Prepared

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
