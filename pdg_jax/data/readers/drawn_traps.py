"""Drawn trap sets: a spot's outline decides its class, and an artifact gives that away, but only in training.

The source domains are the artifacts, as in the melanoma benchmark, and `clean`. Two artifacts go with each class. Of
the images that have one, a share of (1 + bias) / 2 has one of its own class's. In the target, `reversed`, that share is
(1 - bias) / 2. So among them the artifact's correlation with the class is `bias` in training and -`bias` at the target.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pdg_jax.data.inventory import cached_tree
from pdg_jax.data.readers.synthetic import DETAIL, SIDE
from pdg_jax.errors import require
from pdg_jax.files.storage import cache_folder

# The artifacts that go with each class in training.
ARTIFACTS = {"lobed": ("dark_corner", "ruler"), "round": ("bubbles", "hair")}
# How deep a spot's lobes are, as a share of its radius. The ranges do not overlap, so the outline decides the class.
LOBE_DEPTHS = {"lobed": (0.2, 0.35), "round": (0.0, 0.05)}
CLEAN, CLEAN_SHARE, TARGET = "clean", 0.2, "reversed"
DEFAULT_COUNT = 500
CANVAS = SIDE * DETAIL


def traps_folder(name: str, bias: float, repeat: int) -> Path:
    """The tree of `synthetic:traps[:N]`, with N images of each class in the sources, and N more in the target."""
    count = name.partition(":")[2] or str(DEFAULT_COUNT)
    require(count.isdecimal() and int(count) >= 10, f"synthetic:traps:N takes a number of 10 or more, not {count!r}.")
    require(bias <= 1, f"data.trap_bias runs from 0 to 1, and is {bias:g}.")
    folder = cache_folder("synthetic") / f"traps-{int(count)}-bias{bias}-repeat{repeat}"
    return cached_tree(folder, lambda root: _write(root, int(count), bias, repeat))


def _write(root: Path, count: int, bias: float, repeat: int) -> None:
    """A repeat has the same spots at every bias. Each file's name ends with its artifact."""
    for in_target, correlation in enumerate((bias, -bias)):
        for kind, label in enumerate(ARTIFACTS):
            for index, artifact in enumerate(_artifacts(label, count, correlation)):
                folder = root / (TARGET if in_target else artifact) / label
                folder.mkdir(parents=True, exist_ok=True)
                rng = np.random.default_rng([repeat, in_target, kind, index])
                _picture(label, artifact, rng).save(folder / f"{index:04d}-{artifact}.png")


def _artifacts(label: str, count: int, correlation: float) -> list[str]:
    """One for each image of a class. They are counted out, not drawn at random, so the correlation is exact."""
    own, other = ARTIFACTS[label], next(names for each, names in ARTIFACTS.items() if each != label)
    clean = round(CLEAN_SHARE * count)
    agreeing = round((count - clean) * (1 + correlation) / 2)
    return [CLEAN] * clean + [(own if index < agreeing else other)[index % 2] for index in range(count - clean)]


def _picture(label: str, artifact: str, rng: np.random.Generator) -> Image.Image:
    skin, spot = (tuple(int(level) for level in rng.normal(mean, 8)) for mean in ((205, 160, 135), (110, 70, 50)))
    image = Image.new("RGB", (CANVAS, CANVAS), skin)
    pen = ImageDraw.Draw(image)
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    lobes = rng.uniform(*LOBE_DEPTHS[label]) * np.cos(5 * angles + rng.uniform(0, 2 * np.pi))
    radii = rng.uniform(0.2, 0.28) * (1 + lobes)
    outline = rng.uniform(0.46, 0.54, 2) + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    pen.polygon(_scaled(outline), fill=spot)
    noise = rng.normal(0, 4, (SIDE, SIDE, 3))
    _draw_artifact(pen, artifact, rng)
    return Image.fromarray((np.asarray(image.reduce(DETAIL)) + noise).clip(0, 255).astype(np.uint8))


def _draw_artifact(pen: ImageDraw.ImageDraw, artifact: str, rng: np.random.Generator) -> None:
    if artifact == "dark_corner":
        # A ring whose outer edge lies beyond the corners.
        pen.circle((CANVAS / 2, CANVAS / 2), CANVAS, outline=(10, 10, 10), width=int(CANVAS * rng.uniform(0.46, 0.52)))
    elif artifact == "ruler":
        top = rng.choice((0.03, 0.83))
        for left in np.arange(rng.uniform(0, 0.12), 1, 0.12):
            pen.line(_scaled([(left, top), (left, top + 0.14)]), fill=(30, 30, 90), width=DETAIL + 1)
    elif artifact == "bubbles":
        for centre in rng.uniform(0.1, 0.9, (5, 2)):
            pen.circle(_scaled(centre), CANVAS * rng.uniform(0.04, 0.08), outline=(255, 255, 255), width=DETAIL)
    elif artifact == "hair":
        for heights in rng.uniform(0, 1, (3, 3)):
            pen.line(_scaled(list(zip((0, 0.5, 1), heights, strict=True))), fill=(40, 25, 15), width=DETAIL - 1)


def _scaled(points: np.ndarray | list[tuple[float, float]]) -> list[float]:
    """Shares of the side as the canvas's coordinates, in the flat list that Pillow takes."""
    return (CANVAS * np.ravel(points)).tolist()
