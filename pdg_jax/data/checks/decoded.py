"""What decoding did to the images, and what it had to guess or drop."""

from collections.abc import Iterator

from pdg_jax.data.dataset import Collection
from pdg_jax.data.findings import Finding
from pdg_jax.data.images.decoding import Trait

# Each follows a number of images.
DESCRIPTIONS = {
    Trait.WINDOWED: "DICOM image(s) are shown through their own window or table",
    Trait.STRETCHED: "image(s) are stretched from their darkest to their brightest value",
    Trait.INVERTED: "DICOM image(s) are inverted, as their tags say",
    Trait.SEVERAL_FRAMES: "file(s) hold several frames, of which only the first is used",
    Trait.FAULTY_TAGS: "DICOM file(s) have an invalid window or slope, which is ignored, or disagree about inversion",
    Trait.BLANK: "image(s) are of one colour all over",
}
ADVICE = {
    Trait.SEVERAL_FRAMES: "If the first frame is not the one that was labelled, save that one as a file of its own.",
    Trait.FAULTY_TAGS: "Look at them on audit's page. Correct the tags of any that look wrong.",
    Trait.BLANK: "They show the model nothing. Remove them or, for DICOM, correct their window.",
}


def decoding_account(collection: Collection) -> list[str]:
    """Sentences on the documented rules that applied."""
    traits = collection.prepared.traits
    return [f"{len(traits[each]):,} {DESCRIPTIONS[each]}." for each in DESCRIPTIONS if each in traits.keys() - ADVICE]


def decoding_remarks(collection: Collection) -> Iterator[Finding]:
    for trait, advice in ADVICE.items():
        if rows := collection.prepared.traits.get(trait):
            examples = [[path] for path in collection.manifest.rows["path"][rows]]
            yield Finding(trait.value, len(rows), f"{len(rows):,} {DESCRIPTIONS[trait]}.", advice, examples)
