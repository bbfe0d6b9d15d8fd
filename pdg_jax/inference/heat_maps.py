"""Heat maps: which regions support a class. y is the class's logit or, with two classes, the logits' difference.

    gradcam     relu(X w). X is the patch tokens after the last block's first norm, or a ResNet's last feature map,
                and w is the mean over patches of dy/dX.
    rollout     Chefer and others, 2021. For each block, B = the mean over heads of relu(A * dy/dA), with A the
                attention. R = I, then R += B R. The map is the class token's row.
    occlusion   The drop in y when a window is masked.

The first two run the model's own `predict`, and read its passes through `models.taps`. Prompts are held fixed, so a
pass that only feeds the adapter gets no gradient and adds nothing.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from PIL import Image
from scipy import special

from pdg_jax.data.manifest import normalise_name
from pdg_jax.errors import require, unknown
from pdg_jax.inference.placed import PlacedModel, by_name
from pdg_jax.inference.predictor import VIEWS, Bytes, Predictor
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.arrays import Params
from pdg_jax.models.kernels import FULL_PRECISION
from pdg_jax.models.taps import listening

log = logging.getLogger(__name__)

# In the usual order of preference.
MAPS = {"gradcam": "Grad-CAM", "rollout": "gradient rollout", "occlusion": "occlusion"}
# Occlusion cuts each side into this many cells, and masks every square of 2 x 2.
CELLS = 8
# A pass with gradients keeps its activations, so its batch is this many times smaller.
GRADIENT_COST = 4
NO_GRADIENTS = ("occlusion",), "This bundle predicts from its graph, which gives no gradients; its run does."


def heat_maps(model: PlacedModel, pixels: np.ndarray, classes: np.ndarray, kind: str | None = None) -> np.ndarray:
    """A coarse map for each image and its entry of `classes`: (images, rows, columns), whose cells tile the image.

    `pixels` are uint8, at the model's size. `kind` comes from `choose_map`, and is by default the best. For the sum
    of several classes, each entry of `classes` is a row of them.
    """
    kind = kind or choose_map(model)
    if not len(pixels):
        return np.zeros((0, 1, 1), np.float32)
    signs = _signs(model, pixels, classes)
    if kind == "occlusion":
        maps = _occlusion(model, pixels, signs)
    else:
        cost = GRADIENT_COST * (1 + len(VIEWS[model.predictor.flips]))
        maps = model.run((pixels, signs), _GradientMap(model.predictor, kind), cost)
    require(np.isfinite(maps).all(), "The heat maps are not finite. Train again with a lower optim.lr.")
    return maps


def choose_map(model: PlacedModel, asked: str = "auto") -> str:
    """`asked` if the model allows it, or else the best map that it does allow. It logs why."""
    if asked != "auto" and asked not in MAPS:
        raise unknown("heat map", str(asked), ["auto", *MAPS])
    if asked == "occlusion":
        return asked
    allowed, reason = NO_GRADIENTS if model.graph else _allowed_maps(model.predictor)
    if asked in allowed:
        return asked
    if asked != "auto" or allowed == ("occlusion",):
        log.warning("%s The heat maps are by %s.", reason, MAPS[allowed[0]])
    return allowed[0]


def class_number(name: Any, classes: Sequence[str], role: str = "class") -> int:
    known = {normalise_name(each): number for number, each in enumerate(classes)}
    if normalise_name(str(name)) not in known:
        raise unknown(role, str(name), classes)
    return known[normalise_name(str(name))]


def classes_named(name: Any, classes: Sequence[str], positive: tuple[int, ...]) -> tuple[int, ...]:
    """One class or, for the word `positive` if no class is called so, all the positive classes."""
    if positive and normalise_name(str(name)) == "positive" and "positive" not in map(normalise_name, classes):
        return positive
    return (class_number(name, classes),)


def _signs(model: PlacedModel, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For a sum of classes, y is its log odds, and these are that y's gradient with respect to the logits."""
    count, classes = len(model.predictor.classes), np.reshape(classes, (len(pixels), -1))
    chosen = (classes[:, :, None] == np.arange(count)).any(1)
    if model.predictor.multilabel:
        return chosen.astype(np.float32)
    if (chosen.sum(1) == 1).all():
        return class_signs(classes[:, 0], count)
    logits = by_name(model.run(pixels))["logits"]
    inside, outside = (special.softmax(np.where(side, logits, -np.inf), axis=1) for side in (chosen, ~chosen))
    return np.where(chosen.sum(1, keepdims=True) > 1, inside - outside, chosen).astype(np.float32)


def class_signs(classes: np.ndarray, count: int) -> np.ndarray:
    """For each image, the vector whose product with its logits is y."""
    one_hot = np.eye(count, dtype=np.float32)[classes]
    return 2 * one_hot - 1 if count == 2 else one_hot


def mask_colour(model: PlacedModel) -> np.ndarray:
    """The mean by which the backbone standardises."""
    return np.round(255 * np.clip(model.predictor.architecture.mean, 0, 1)).astype(np.uint8)


def enlarged(cells: np.ndarray, width: int, height: int) -> np.ndarray:
    """A map at an image's size, interpolated between its cells' centres."""
    return np.asarray(Image.fromarray(cells.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))


def _occlusion(model: PlacedModel, pixels: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Each cell gets the mean drop of the windows that cover it."""
    size = pixels.shape[1]
    cell = np.arange(size) * CELLS // size
    corners = np.array(list(itertools.product(range(CELLS - 1), repeat=2)))
    inside = np.isin(np.arange(CELLS) - corners[..., None], (0, 1))
    covers = inside[:, 0, :, None] & inside[:, 1, None, :]
    masks = covers[:, cell][:, :, cell, None]
    colour, maps = mask_colour(model), []
    for image, sign in zip(pixels, signs, strict=True):
        y = by_name(model.run(np.concatenate([image[None], np.where(masks, colour, image)])))["logits"] @ sign
        maps.append(np.tensordot(y[0] - y[1:], covers, 1) / covers.sum(0))
    return np.array(maps, np.float32)


class _Tap(NamedTuple):
    # Its index among all the taps of one call of the model.
    place: int
    # Without the batch's axis.
    shape: tuple[int, ...]


class _Pass(NamedTuple):
    """The taps of one pass through the backbone. A ResNet's has only `features`."""

    features: _Tap
    attention: tuple[_Tap, ...] = ()
    output: _Tap | None = None


@functools.lru_cache(maxsize=4)
def _in_float32(predictor: Predictor) -> Predictor:
    """Fused attention would hide its weights."""
    return predictor if predictor.kernels == FULL_PRECISION else dataclasses.replace(predictor, kernels=FULL_PRECISION)


@functools.lru_cache(maxsize=4)
def _passes(predictor: Predictor) -> list[_Pass]:
    """Traces the model once, to learn which taps it passes. Passes may share their first blocks."""
    passes: list[_Pass] = []
    places, block = itertools.count(), None
    latest: dict[tuple[str, int | None], _Tap] = {}

    def note(name: str, value: Any) -> Any:
        nonlocal block
        here = latest[name, block] = _Tap(next(places), np.shape(value)[1:])
        if name == "block":
            block = value
        elif name == "feature_map":
            passes.append(_Pass(here))
        elif name == "output" and block is not None:
            attention = tuple(latest["attention", index] for index in range(block + 1))
            passes.append(_Pass(latest["normed", block], attention, here))
            block = None
        return value

    size, shapes = predictor.architecture.image_size, predictor.shapes
    with listening(note):
        jax.eval_shape(lambda *given: predictor(*given), shapes, jax.ShapeDtypeStruct((1, size, size, 3), jnp.uint8))
    return passes


@functools.lru_cache(maxsize=4)
def _allowed_maps(predictor: Predictor) -> tuple[tuple[str, ...], str]:
    """The maps that this model allows, the best first, and why it allows no others."""
    predictor = _in_float32(predictor)
    if predictor.has_own_code and not _keeps_images(predictor):
        return ("occlusion",), "The method's own `predict` does not give the backbone its images as they are."
    if not all(each.attention for each in _passes(predictor)):
        return ("gradcam", "occlusion"), "Gradient rollout needs attention, and this backbone has none."
    architecture = predictor.architecture
    if isinstance(architecture, Architecture) and architecture.pooling in ("mean", "mean_then_norm"):
        # On such ViTs Grad-CAM missed a planted shortcut that rollout found.
        return ("rollout", "gradcam", "occlusion"), ""
    return tuple(MAPS), ""


def _keeps_images(predictor: Predictor) -> bool:
    """Whether a user's `predict` neither turns, crops nor stacks the images, which would misplace a gradient map."""
    spec, size = predictor.spec, predictor.architecture.image_size
    unchanged: list[bool] = []
    rows: set[int] = set()

    def predict(params: Params, images: Array) -> Any:
        def note(name: str, value: Any) -> Any:
            if name == "images":
                unchanged.append(value is images)
            elif name in ("output", "feature_map"):
                rows.add(len(value))
            return value

        with listening(note):
            return spec.method.predict(spec.bind(params), images)

    jax.eval_shape(predict, spec.shapes, jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32))
    return bool(unchanged) and all(unchanged) and rows == {1}


class _Reading(NamedTuple):
    """What a map needs at one tap: `formula(value, dy/dvalue)`, which has this shape for each image."""

    formula: Callable[[Array, Array], Array]
    shape: tuple[int, ...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _read(formula: Callable[[Array, Array], Array], value: Array, slot: Array) -> Array:
    """Returns `value`. The backward pass hands `formula(value, dy/dvalue)` out as the gradient of `slot`."""
    return value


_read.defvjp(
    lambda formula, value, slot: (value, value), lambda formula, value, gradient: (gradient, formula(value, gradient))
)


@dataclass(frozen=True)
class _GradientMap:
    """Grad-CAM or gradient rollout as a function to compile. Equal ones share their compiled program."""

    predictor: Predictor
    kind: str

    def __call__(self, params: Params, batch: tuple[Bytes, Array]) -> Float[Array, "batch rows columns"]:
        predictor, (images, signs) = _in_float32(self.predictor), batch
        passes, flips = _passes(predictor), [(), *VIEWS[predictor.flips]]
        readings = {tap.place: reading for each in passes for tap, reading in self._readings(each)}

        def y(slots: dict[int, Array]) -> Array:
            places = itertools.count()

            def listen(name: str, value: Any) -> Any:
                place = next(places)
                if name == "prompt":
                    return jax.lax.stop_gradient(value)
                return _read(readings[place].formula, value, slots[place]) if place in readings else value

            with listening(listen):
                logits = predictor(params, images).logits
            # The logits are the views' mean, and each view's map is that of its own y.
            return len(flips) * (logits * signs).sum()

        rows = len(images) * len(flips)
        read = jax.grad(y)({place: jnp.zeros((rows, *reading.shape)) for place, reading in readings.items()})
        maps = jnp.stack([self._map(each, read) for each in passes]).sum(0)
        by_view = maps.reshape(len(images), len(flips), *maps.shape[1:])
        return jnp.stack([jnp.flip(by_view[:, view], axes) for view, axes in enumerate(flips)]).mean(0)

    def _readings(self, one: _Pass) -> Iterator[tuple[_Tap, _Reading]]:
        if one.output is None:
            yield one.features, _Reading(_grad_cam, one.features.shape[:-1])
        elif self.kind == "gradcam":
            grid = self.predictor.architecture.grid
            yield one.features, _Reading(lambda *both: _grad_cam(*map(self._patches, both)), (grid, grid))
        else:
            yield from ((tap, _Reading(_relevance, tap.shape[1:])) for tap in one.attention)
            yield one.output, _Reading(_share_of_gradient, one.output.shape[:1])

    def _map(self, one: _Pass, read: dict[int, Array]) -> Array:
        if one.output is None or self.kind == "gradcam":
            return read[one.features.place]
        return self._patches(_rollout(read[one.output.place], [read[tap.place] for tap in one.attention]))

    def _patches(self, tokens: Array) -> Array:
        """Drops the class token and the registers, which come before the patches, and the prompt, which follows."""
        end, grid = self.predictor.architecture.tokens, self.predictor.architecture.grid
        return tokens[:, end - grid**2 : end].reshape(len(tokens), grid, grid, *tokens.shape[2:])


def _grad_cam(x: Float[Array, "batch rows columns width"], gradient: Array) -> Float[Array, "batch rows columns"]:
    return jax.nn.relu((x * gradient.mean((1, 2), keepdims=True)).sum(-1))


def _relevance(attention: Float[Array, "batch heads queries keys"], gradient: Array) -> Array:
    return jax.nn.relu(attention * gradient).mean(1)


def _share_of_gradient(_: Array, gradient: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens"]:
    """How much the head reads each of the last block's tokens: 1 for the class token, unless patches are pooled."""
    norms = jnp.linalg.norm(gradient, axis=-1)
    return norms / jnp.maximum(norms.sum(1, keepdims=True), jnp.finfo(norms.dtype).tiny)


def _rollout(start: Float[Array, "batch tokens"], relevances: list[Array]) -> Float[Array, "batch tokens"]:
    """The row start (R - I), multiplied out from the last block to the first."""
    gained = jnp.zeros_like(start)
    for b in reversed(relevances):
        # The blocks before a prompt joins have fewer tokens.
        start, gained = start[:, : b.shape[1]], gained[:, : b.shape[1]]
        gained += jnp.einsum("bq,bqk->bk", start + gained, b, precision="highest")
    return gained
