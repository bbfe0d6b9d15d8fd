"""Data that are drawn on demand: `synthetic:shapes`, four shapes in four styles, and `synthetic:traps`.

In a trap set, a spot's outline decides its class, and an artifact gives that away, but only in training.
The source domains are the artifacts, as in the melanoma benchmark, and `clean`. Two artifacts go with each class. Of
the images that have one, a share of (1 + bias) / 2 has one of its own class's. In the target, `reversed`, that share is
(1 - bias) / 2. So among them the artifact's correlation with the class is `bias` in training and -`bias` at the target.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pdg_jax.data.cache import cached_tree
from pdg_jax.errors import UserError, require
from pdg_jax.files.storage import cache_folder

CLASSES = ("cross", "disc", "stripes", "triangle")
DOMAINS = ("chalk", "grain", "ink", "poster")
SIDE = 32
# Shapes are drawn this many times larger and then shrunk, for smooth edges.
DETAIL = 3
# The artifacts that go with each class in training.
ARTIFACTS = {"lobed": ("dark_corner", "ruler"), "round": ("bubbles", "hair")}
# How deep a spot's lobes are, as a share of its radius. The ranges do not overlap, so the outline decides the class.
LOBE_DEPTHS = {"lobed": (0.2, 0.35), "round": (0.0, 0.05)}
CLEAN, CLEAN_SHARE, TARGET = "clean", 0.2, "reversed"
DEFAULT_COUNT = 500
CANVAS = SIDE * DETAIL


def shapes_folder(name: str) -> Path:
    """The tree of `synthetic:shapes` or `synthetic:shapes:N`, with N images in each class folder."""
    kind, _, count = name.partition(":")
    if kind != "shapes" or not (count or "0").isdigit():
        raise UserError(f"Unknown data synthetic:{name}. Use synthetic:shapes or synthetic:traps.")
    folder = cache_folder("synthetic") / f"shapes-{count or 150}"
    return cached_tree(folder, lambda root: write_shapes(root, int(count or 150)))


def write_shapes(root: Path, count: int) -> None:
    for style, domain in enumerate(DOMAINS):
        for kind, label in enumerate(CLASSES):
            (root / domain / label).mkdir(parents=True)
            for index in range(count):
                rng = np.random.default_rng([style, kind, index])
                _paint(_outline(label, rng), domain, rng).save(root / domain / label / f"{index:04d}.png")


def _outline(label: str, rng: np.random.Generator) -> np.ndarray:
    """How much of each pixel the shape covers."""
    canvas = Image.new("L", (SIDE * DETAIL,) * 2)
    pen = ImageDraw.Draw(canvas)
    x, y = SIDE * DETAIL * rng.uniform(0.44, 0.56, 2)
    radius = SIDE * DETAIL * rng.uniform(0.3, 0.4)
    if label == "disc":
        pen.circle((x, y), radius, fill=255)
    elif label == "triangle":
        pen.regular_polygon((x, y, radius), 3, fill=255)
    elif label == "cross":
        pen.rectangle((x - radius, y - radius / 4, x + radius, y + radius / 4), fill=255)
        pen.rectangle((x - radius / 4, y - radius, x + radius / 4, y + radius), fill=255)
    else:
        for top in y + radius * np.array([-1.0, -0.2, 0.6]):
            pen.rectangle((x - radius, top, x + radius, top + 0.4 * radius), fill=255)
    return np.asarray(canvas.rotate(rng.uniform(-15, 15)).reduce(DETAIL))[..., None] / 255


def _paint(cover: np.ndarray, domain: str, rng: np.random.Generator) -> Image.Image:
    ground, figure, noise = {
        "chalk": ((20, 60, 40), (235, 235, 225), 4),
        "grain": ((70, 60, 60), (190, 170, 140), 22),
        "ink": ((240, 235, 215), (30, 30, 80), 4),
        "poster": (rng.uniform(0, 110, 3), rng.uniform(140, 255, 3), 2),
    }[domain]
    pixels = cover * np.array(figure) + (1 - cover) * np.array(ground) + rng.normal(0, 10, 3)
    return Image.fromarray((pixels + rng.normal(0, noise, pixels.shape)).clip(0, 255).astype(np.uint8))


def traps_folder(name: str, bias: float, repeat: int) -> Path:
    """The tree of `synthetic:traps[:N]`, with N images of each class in the sources, and N more in the target."""
    count = name.partition(":")[2] or str(DEFAULT_COUNT)
    require(count.isdecimal() and int(count) >= 10, f"synthetic:traps:N takes a number of 10 or more, not {count!r}.")
    require(bias <= 1, f"data.trap_bias runs from 0 to 1, and is {bias:g}.")
    folder = cache_folder("synthetic") / f"traps-{int(count)}-bias{bias}-repeat{repeat}"
    return cached_tree(folder, lambda root: _write_traps(root, int(count), bias, repeat))


def _write_traps(root: Path, count: int, bias: float, repeat: int) -> None:
    """A repeat has the same spots at every bias. Each file's name ends with its artifact."""
    for in_target, correlation in enumerate((bias, -bias)):
        for kind, label in enumerate(ARTIFACTS):
            for index, artifact in enumerate(_artifacts(label, count, correlation)):
                folder = root / (TARGET if in_target else artifact) / label
                folder.mkdir(parents=True, exist_ok=True)
                rng = np.random.default_rng([repeat, in_target, kind, index])
                _trap_picture(label, artifact, rng).save(folder / f"{index:04d}-{artifact}.png")


def _artifacts(label: str, count: int, correlation: float) -> list[str]:
    """One for each image of a class. They are counted out, not drawn at random, so the correlation is exact."""
    own, other = ARTIFACTS[label], next(names for each, names in ARTIFACTS.items() if each != label)
    clean = round(CLEAN_SHARE * count)
    agreeing = round((count - clean) * (1 + correlation) / 2)
    return [CLEAN] * clean + [(own if index < agreeing else other)[index % 2] for index in range(count - clean)]


def _trap_picture(label: str, artifact: str, rng: np.random.Generator) -> Image.Image:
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
