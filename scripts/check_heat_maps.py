"""Three checks of the heat maps, on a model and some of your images.

python scripts/check_heat_maps.py RUN DATA [--images 32] [--maps gradcam rollout occlusion]
"""

import argparse
import dataclasses

import numpy as np
from scipy import stats

import pdg_jax
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.inference.heat_maps import MAPS, choose_map, class_signs, enlarged, heat_maps, mask_colour
from pdg_jax.inference.image_files import NewImages, loaded_images
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.scoring.heads import fit_head

MARK_COLOUR, REMOVED_SHARE = (0, 160, 255), 0.2


def with_marks(pixels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The images with a blue square in one of 4 x 4 places, and for each pixel whether it is in the square."""
    quarter = np.arange(pixels.shape[1]) * 4 // pixels.shape[1]
    inside = 4 * quarter[:, None] + quarter == rng.integers(16, size=(len(pixels), 1, 1))
    return np.where(inside[..., None], np.array(MARK_COLOUR, np.uint8), pixels), inside


def taught_the_mark(trained: TrainedModel, pixels: np.ndarray, rng: np.random.Generator) -> TrainedModel:
    """With a new head, for which the mark alone makes an image class 1 and not class 0."""
    features = trained.run(np.concatenate([pixels, with_marks(pixels, rng)[0]])).features
    head = fit_head(features, np.repeat([0, 1], len(pixels)), len(trained.classes), 1.0, False)
    return dataclasses.replace(trained, params=trained.params | head)


def marks_found(trained: TrainedModel, marked: np.ndarray, inside: np.ndarray, kind: str) -> float:
    """The share of images whose map for class 1 is hottest inside the mark. Chance is 1 in 16."""
    maps = _at_full_size(heat_maps(trained, marked, np.ones(len(marked), int), kind), marked)
    hottest = inside.reshape(maps.shape)[np.arange(len(maps)), maps.argmax(1)]
    return float(np.mean(hottest & (maps.max(1) > 0)))


def randomised(trained: TrainedModel, blocks: int, rng: np.random.Generator) -> TrainedModel:
    """With the entries of each tensor shuffled, in the head and in this many of the last blocks."""
    depth = trained.predictor.architecture.depth
    parts = ("head.", *(f"backbone.blocks.{index}." for index in range(depth - blocks, depth)))
    shuffled = {
        name: rng.permutation(each.ravel()).reshape(each.shape)
        for name, each in trained.params.items()
        if name.startswith(parts)
    }
    return dataclasses.replace(trained, params=trained.params | shuffled)


def likeness(maps: np.ndarray, others: np.ndarray) -> float:
    """The mean of Spearman's correlation between each image's two maps. A flat map is like no other."""
    pairs = zip(maps.reshape(len(maps), -1), others.reshape(len(maps), -1), strict=True)
    return float(np.mean([stats.spearmanr(a, b).statistic if np.ptp(a) and np.ptp(b) else 0 for a, b in pairs]))


def fall(trained: TrainedModel, pixels: np.ndarray, classes: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """How far each image's y falls when the hottest fifth of its map's cells is masked."""
    ranks = np.argsort(np.argsort(-maps.reshape(len(maps), -1), kind="stable")).reshape(maps.shape)
    cell = np.arange(pixels.shape[1]) * maps.shape[1] // pixels.shape[1]
    removed = (ranks < round(REMOVED_SHARE * maps[0].size))[:, cell][:, :, cell, None]
    before, after = (trained.run(each).logits for each in (pixels, np.where(removed, mask_colour(trained), pixels)))
    return ((before - after) * class_signs(classes, len(trained.classes))).sum(1)


def _at_full_size(maps: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    return np.array([enlarged(each, *pixels.shape[1:3]).ravel() for each in maps])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=32, help="as many again teach the model the mark")
    parser.add_argument("--maps", nargs="+", choices=MAPS, default=["gradcam", "rollout"])
    flags = parser.parse_args()
    enable_compilation_cache()
    trained, rng = pdg_jax.load_model(flags.run), np.random.default_rng(0)
    files = list(NewImages(flags.run, flags.data, {}).files())
    drawn = loaded_images(trained, (files[row] for row in rng.permutation(len(files))[: 2 * flags.images]))
    pixels, teaching = np.array_split(np.array([each.pixels for each in drawn if not each.error]), 2)

    classes, depth = trained.run(pixels).logits.argmax(1), trained.predictor.architecture.depth
    taught, (marked, inside) = taught_the_mark(trained, teaching, rng), with_marks(pixels, rng)
    print(f"The new head sees the mark in {np.mean(taught.run(marked).logits.argmax(1) == 1):.0%} of images.")
    broken = {blocks: randomised(trained, blocks, rng) for blocks in (0, depth // 3, depth)}
    by_chance = {}
    for kind in dict.fromkeys(choose_map(trained, asked) for asked in flags.maps):
        maps = heat_maps(trained, pixels, classes, kind)
        if maps.shape not in by_chance:
            by_chance[maps.shape] = fall(trained, pixels, classes, rng.random(maps.shape))
        hottest, chance = fall(trained, pixels, classes, maps), by_chance[maps.shape]
        print(f"{MAPS[kind]}\n  hottest inside the mark: {marks_found(taught, marked, inside, kind):.0%}")
        for blocks, model in broken.items():
            alike = likeness(maps, heat_maps(model, pixels, classes, kind))
            print(f"  likeness once the head and {blocks} blocks are random: {alike:.2f}")
        print(f"  fall in y: {hottest.mean():.2f}, against {chance.mean():.2f} for random cells", end="")
        print(f"; the difference has a standard error of {stats.sem(hottest - chance):.2f}")


if __name__ == "__main__":
    main()
