"""The demo's data: shapes drawn in four styles."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pdg_jax.data.inventory import cached_tree
from pdg_jax.errors import require
from pdg_jax.files.storage import cache_folder

CLASSES = ("cross", "disc", "stripes", "triangle")
DOMAINS = ("chalk", "grain", "ink", "poster")
SIDE = 32
# Shapes are drawn this many times larger and then shrunk, for smooth edges.
DETAIL = 3


def shapes_folder(name: str) -> Path:
    """The tree of `synthetic:shapes` or `synthetic:shapes:N`, with N images in each class folder."""
    kind, _, count = name.partition(":")
    require(
        kind == "shapes" and (count or "0").isdigit(),
        f"Unknown data synthetic:{name}. Use synthetic:shapes or synthetic:traps.",
    )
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
