"""A method's model: a backbone, a head and the method's own modules, as one Flax module."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from jax import Array

from pdg_jax.errors import require
from pdg_jax.methods.base import Method, Prediction
from pdg_jax.models.architecture import AnyArchitecture, Architecture
from pdg_jax.models.arrays import Binder, Params
from pdg_jax.models.backbone import Images
from pdg_jax.models.binders import backbone_binder
from pdg_jax.models.classifier import Classifier, Logits, Task
from pdg_jax.models.kernels import FULL_PRECISION, Kernels
from pdg_jax.models.vit import ViT


def keys_of(seed: int) -> tuple[Array, Array]:
    """Two random keys: one for initialisation, and one for the training steps."""
    first, second = jax.random.split(jax.random.key(seed))
    return first, second


def rngs_for(key: Array, part: str) -> nnx.Rngs:
    """Each part of a model has its own random stream, so that all methods start from the same backbone and head."""
    return nnx.Rngs(jax.random.fold_in(key, ("backbone", "head", "method", "lora").index(part)))


def build_backbone(architecture: AnyArchitecture, kernels: Kernels, pretrained: Params | None, key: Array) -> Any:
    """With the parameters `pretrained`, or else initialised at random."""
    if pretrained:
        return backbone_binder(architecture, kernels)(pretrained)
    assert isinstance(architecture, Architecture), "Only a ViT starts from scratch."
    return ViT(architecture, rngs_for(key, "backbone"), kernels)


class Model(Classifier):
    """An ordinary Flax NNX module, from float images to logits. `create_model` and `load_model` give one.

    Attributes:
        backbone: From standardised images to features.
        head: From features to logits.
        method: The `Method` that trains it and predicts with it. That method's modules are attributes too.
        task: Has `classes`, `domains` and `width`.

    Example:
        >>> import jax, numpy as np, pdg_jax
        >>> model = pdg_jax.create_model("erm", "", classes=5, image_size=16)
        >>> images = np.full((2, 16, 16, 3), 0.5, np.float32)
        >>> jax.jit(jax.grad(lambda images: model(images)[:, 0].sum()))(images).shape
        (2, 16, 16, 3)
    """

    def __init__(self, backbone: Any, method: Method, task: Task, dropout_rate: float, key: Array) -> None:
        if isinstance(backbone, ViT):
            task = dataclasses.replace(task, token_width=backbone.architecture.width)
        super().__init__(backbone, task, dropout_rate, rngs_for(key, "head"))
        self.method = method
        for name, module in method.modules(task, rngs_for(key, "method")).items():
            require(name not in ("method", "task", "predict"), f"A method's module cannot be named {name!r}.")
            setattr(self, name, module)

    def __call__(self, images: Images) -> Logits:
        """The logits, (images, classes), of RGB images in 0..1 with the shape (images, height, width, 3)."""
        return self.predict(images).logits

    def predict(self, images: Images) -> Prediction:
        """The logits of the same images, with the features and the adapter's weights."""
        require(
            jax.numpy.issubdtype(images.dtype, jax.numpy.floating),
            f"The model takes float images in 0..1, and these are {images.dtype}. Divide bytes by 255.",
        )
        return self.method.predict(self, self.backbone.standardise(images))


@dataclass(frozen=True)
class ModelSpec:
    """Everything that defines a `Model` on a built-in backbone, apart from its arrays."""

    architecture: AnyArchitecture
    method: Method
    task: Task
    dropout: float = 0.0
    kernels: Kernels = FULL_PRECISION
    # Whether Flax's own layers are in evaluation mode: no Dropout, and BatchNorm's running statistics.
    evaluating: bool = False

    def build(self, key: Array, pretrained: Params | None = None) -> Model:
        backbone = build_backbone(self.architecture, self.kernels, pretrained, key)
        model = Model(backbone, self.method, self.task, self.dropout, key)
        if self.evaluating:
            model.eval()
        return model

    @property
    def backbone_shapes(self) -> Params:
        return backbone_binder(self.architecture, self.kernels).shapes

    @functools.cached_property
    def bind(self) -> Binder:
        return Binder(nnx.eval_shape(lambda shapes: self.build(jax.random.key(0), shapes), self.backbone_shapes))

    @property
    def shapes(self) -> Params:
        return self.bind.shapes
