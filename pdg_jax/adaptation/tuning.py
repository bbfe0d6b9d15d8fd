"""Tuning a ViT's attention and its head on a site's labelled images, as the recipe tunes them on the sources."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from PIL import Image

from pdg_jax.adaptation.refits import Refit
from pdg_jax.adaptation.site import Site, read_again
from pdg_jax.data.images.augment import Preset, augment
from pdg_jax.errors import require
from pdg_jax.files.progress import with_progress
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.arrays import Params
from pdg_jax.models.lora import is_attention

EPOCHS, BATCH_SIZE, MOST_STEPS, WARMUP_STEPS = 9, 6, 300, 10
BACKBONE_RATE, HEAD_RATE = 2e-5, 1e-4
# The images are held in memory. With more labels than this, continued training is the better use of them.
MOST_IMAGES = 1000
# Without `--tune`, a CPU tunes a ViT of up to this many multiplications an image: ViT-S/14 at 168 pixels. One with
# fewer blocks than a usual pretrained ViT has little to gain.
MOST_PRODUCTS_ON_A_CPU, FEWEST_BLOCKS = 3.5e9, 12


def why_not_tuned(trained: TrainedModel, labels: np.ndarray, asked: bool | None) -> str:
    """A reason, or a blank if the backbone is to be tuned. It refuses what was `asked` and cannot be done."""
    predictor, architecture = trained.predictor, trained.predictor.architecture
    obstacles = {
        "that needs a single ViT with a built-in method": (
            not isinstance(architecture, Architecture) or predictor.has_own_code or predictor.members > 1
        ),
        "an image has several labels": predictor.multilabel,
        "some class has no label, and could be forgotten unnoticed": len(np.unique(labels)) < len(trained.classes),
        f"there are over {MOST_IMAGES:,} labels, for which continued training is better": len(labels) > MOST_IMAGES,
    }
    reason = next((text for text, holds in obstacles.items() if holds), "")
    require(not (asked and reason), f"--tune cannot be used here: {reason}.")
    if reason or asked is not None:
        return reason or ("" if asked else "--no-tune was given")
    assert isinstance(architecture, Architecture)
    if architecture.depth < FEWEST_BLOCKS:
        return "it is a very small one; --tune tries it"
    is_slow = trained.layout.platform == "cpu" and architecture.products > MOST_PRODUCTS_ON_A_CPU
    return "that is slow on a CPU with this model; --tune tries it" if is_slow else ""


class Tuner:
    """Holds the pixels of some of the site's images. Positions count within `rows`."""

    def __init__(self, trained: TrainedModel, site: Site, rows: np.ndarray) -> None:
        # The distances were fitted on features that tuning changes.
        calibration = dataclasses.replace(trained.calibration, whitening=None, centres=None, farthest=None)
        self.model, predictor = dataclasses.replace(trained, calibration=calibration), trained.predictor
        self.pixels, self.labels = read_again(trained, site, rows), site.images.labels[rows]
        # A model predicts with the flips that keep its labels.
        self.preset = Preset(0.5, predictor.flips, rotation=15)  # type: ignore[arg-type]
        self.names = [name for name in trained.params if name.startswith("head.") or is_attention(name)]
        self.optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())

        def loss(tuned: Params, params: Params, images: Array, labels: Array) -> Array:
            logits = predictor.predict(params | tuned, predictor.architecture.from_bytes(images)).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits / calibration.temperature, labels).mean()

        def step(state: tuple, params: Params, batch: tuple[Array, Array], rate: Array, share: Array) -> tuple:
            """`share` is that of the new weights in their running mean."""
            tuned, moments, mean = state
            updates, moments = self.optimizer.update(jax.grad(loss)(tuned, params, *batch), moments)
            rates = {name: rate * (HEAD_RATE if name.startswith("head.") else BACKBONE_RATE) for name in tuned}
            tuned = jax.tree.map(lambda value, own, update: value - own * update, tuned, rates, updates)
            return tuned, moments, jax.tree.map(lambda old, new: old + share * (new - old), mean, tuned)

        self.step = trained.layout.jit(step, donate_argnums=0)

    def learn(self, positions: np.ndarray, head: Refit) -> tuple[TrainedModel, np.ndarray]:
        """The model that starts from `head` and trains on these images, and its calibrated logits for all of them.

        It has the mean weights of its last three quarters. Classes are drawn by the square root of their size.
        """
        model, layout, rng = head.applied_to(self.model), self.model.layout, np.random.default_rng(0)
        batch_size, size = layout.round_up(BATCH_SIZE), model.predictor.architecture.image_size
        steps = min(max(EPOCHS * len(positions) // BATCH_SIZE, WARMUP_STEPS), MOST_STEPS)
        chances = np.bincount(self.labels[positions])[self.labels[positions]] ** -0.5
        tuned, mean = ({name: jnp.copy(model.placed[name]) for name in self.names} for _ in range(2))
        state = tuned, self.optimizer.init(tuned), mean
        for step in with_progress(range(steps), f"Tuning on {len(positions)} images", unit="step"):
            drawn = rng.choice(positions, batch_size, p=chances / chances.sum())
            images = np.stack([augment(Image.fromarray(self.pixels[at]), size, self.preset, rng) for at in drawn])
            schedule = min((step + 1) / WARMUP_STEPS, 1.0), 1 / max(step + 1 - steps // 4, 1)
            state = jax.block_until_ready(
                self.step(state, model.placed, layout.put_rows((images, self.labels[drawn])), *schedule)
            )
        model = dataclasses.replace(model, params=model.params | layout.fetch(state[2]))
        return model, model.table(model.run(self.pixels)).logits
