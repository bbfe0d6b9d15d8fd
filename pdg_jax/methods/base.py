"""The contract between a method and the training step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
from flax import nnx
from jax import Array
from jaxtyping import Float, Int, Key, Shaped

from pdg_jax.models.backbone import Features, Images
from pdg_jax.models.classifier import Classifier, Logits, Task

State = dict[str, Any]
# The loss, the method's new state, and scalars to log.
Outcome = tuple[Float[Array, ""], State, dict[str, Array]]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class FeatureSource:
    """The backbone and images from which a batch's `features` were computed. They are compared by identity."""

    backbone: Any
    images: Any


class Batch(NamedTuple):
    """The images of one step, on all devices together.

    With balanced sampling its rows are ordered by domain, with the same number from each.

    Attributes:
        images: Standardised for the backbone.
        labels: Each image's class, counted from 0.
        domains: Each image's source domain, counted from 0; for a method that discovers its domains, its cluster.
        keys: A random key for each image. Draws from these do not depend on how the batch is split.
        extras: Whatever `Method.prepare` adds, with one row for each image.
        features: The prompt-free features, if MIRO has already computed them. Read them through `forward`,
            which recomputes them if `images` have changed.
        feature_source: Internal.
        offsets: What `train.debias` adds to each image's logits, or None. `forward` adds it.

    Example:
        >>> import jax, numpy as np, pdg_jax
        >>> rows = np.array([0, 1])
        >>> batch = pdg_jax.Batch(np.zeros((2, 16, 16, 3)), rows, rows, jax.random.split(jax.random.key(0)))
        >>> batch._replace(images=batch.images[:, :, ::-1]).images.shape
        (2, 16, 16, 3)
    """

    images: Images
    labels: Int[Array, " batch"]
    domains: Int[Array, " batch"]
    keys: Key[Array, " batch"]
    extras: Any = None
    features: Features | None = None
    feature_source: FeatureSource | None = None
    offsets: Logits | None = None


class Prediction(NamedTuple):
    """A model's outputs for a batch of images.

    Attributes:
        logits: (images, classes), not calibrated.
        features: (images, width): the head's input.
        domain_weights: (images, domains): the adapter's weight for each source domain or cluster, if there is one.

    Example:
        >>> import numpy as np, pdg_jax
        >>> pdg_jax.Prediction(logits=np.zeros((2, 7)), features=np.zeros((2, 384))).domain_weights is None
        True
    """

    logits: Logits
    features: Features
    domain_weights: Float[Array, "batch domains"] | None = None


@dataclass(frozen=True)
class Discovery:
    """When and how the training images are clustered into domains. Blocks count from 1, and epochs from 0.

    AUTO for the clusters or the block, and "auto" for the statistic, are resolved before the first step.
    """

    clusters: int
    blocks: tuple[int, ...]
    # None means every epoch. The run trains as plain ERM until the first of these.
    epochs: tuple[int, ...] | None
    statistic: str = "class_token"
    centre_classes: bool = False
    # Whether each clustering puts the clusters' sizes in the method's state, as "sizes".
    sizes_in_state: bool = False


@dataclass(frozen=True)
class Method:
    """A training objective. Its fields are its hyper-parameters and become the config's `method` section.

    Subclass it as a frozen dataclass. Only `loss` must be supplied. Everything here is traced by JAX, and does no I/O.

    Attributes:
        min_domains: The fewest source domains for which the loss is defined.
        min_rows: The fewest images of each domain that it needs in a batch.
        sliceable: Whether, after `prepare`, the loss is a mean over rows, which allows gradient accumulation.
        multilabel: Whether the loss allows several labels for an image. `task.cross_entropy` does.
        adds_offsets: Whether your own loss adds `batch.offsets` to its logits, as `forward` does, for `train.debias`.

    Example:
        >>> import dataclasses, pdg_jax
        >>> @dataclasses.dataclass(frozen=True)
        ... class SmallLogits(pdg_jax.Method):
        ...     penalty: float = 0.01
        ...
        ...     def loss(self, model, state, batch, step, key):
        ...         _, logits = pdg_jax.forward(model, batch)
        ...         risk = model.task.cross_entropy(logits, batch.labels).mean()
        ...         return risk + self.penalty * (logits**2).mean(), state, {"risk": risk}
        >>> pdg_jax.create_model(SmallLogits(), "", classes=2, image_size=16).method
        SmallLogits(penalty=0.01)
    """

    min_domains: ClassVar[int] = 1
    min_rows: ClassVar[int] = 1
    sliceable: ClassVar[bool] = False
    multilabel: ClassVar[bool] = False
    adds_offsets: ClassVar[bool] = False
    # False for the probe, which only fits its head before the first step.
    takes_steps: ClassVar[bool] = True
    # Whether `modules` adds a prompt for each domain, as `model.prompts()`. That needs a backbone with tokens.
    has_domain_prompts: ClassVar[bool] = False

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        """Returns the loss, the new state, and scalars to log.

        Args:
            model: Has `backbone`, `head`, `task`, and what `modules` added.
            state: What `initial_state` or the last step returned.
            batch: After `prepare`.
            step: The number of updates done.
            key: A random key for this step.
        """
        raise NotImplementedError

    @property
    def pooled(self) -> bool:
        """Whether batches are drawn from all training images, rather than equally from each domain."""
        return self.discovery is not None

    @property
    def discovery(self) -> Discovery | None:
        """How to find domains by clustering, for a method that does not use the given ones."""
        return None

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        """Additional Flax NNX modules, which become attributes of the model."""
        return {}

    def group(self, parameter: str) -> str:
        """A parameter's optimiser group, by its dotted name: backbone, head, prompts, adapter or frozen."""
        module = parameter.partition(".")[0]
        return module if module in ("backbone", "prompts", "adapter") else "head"

    def initial_state(self, task: Task) -> State:
        """Arrays that the loss carries from step to step. They are checkpointed."""
        return {}

    def prepare(self, batch: Batch, task: Task, key: Array) -> Batch:
        """Transforms the whole batch, as mixup does, before gradient accumulation splits it into slices."""
        return batch

    def resets_optimizer(self, task: Task, step: Array) -> Array | bool:
        """Whether the optimiser's moments are cleared just before this step's update."""
        return False

    def scales_update(self, task: Task, step: Array) -> Array | None:
        """A factor on this step's update, and so on every learning rate. None leaves the update as it is."""
        return None

    def predict(self, model: Classifier, images: Images) -> Prediction:
        """The model's prediction for standardised images."""
        features = model.backbone(images)
        return Prediction(model.head(features), features)

    # The remaining hooks serve the prompt methods. Other methods keep these defaults.

    @property
    def always_prompted(self) -> bool:
        """Whether the backbone only ever trains with prompts, so that MIRO must compare it with prompts too."""
        return False

    def prompt_entry(self, depth: int) -> int:
        """The number of blocks, out of `depth`, that run before the prompts are appended."""
        return 0

    def with_discovery(self, chosen: Discovery) -> Self:
        """A copy whose automatic clustering settings are replaced by `chosen`."""
        return self

    def finished(self) -> "Method":
        """The method whose modules and `predict` make up the trained model. A bare `Method` is a plain classifier."""
        return Method() if type(self).predict is Method.predict else self


# A function with the arguments and the result of `Method.loss`.
Loss = Callable[[Classifier, State, Batch, Array, Array], Outcome]


def by_domain(rows: Shaped[Array, "batch *rest"], task: Task) -> Shaped[Array, "domains rows *rest"]:
    """A balanced batch's rows as (domains, rows per domain, ...)."""
    return rows.reshape(task.domains, -1, *rows.shape[1:])


def domain_risks(logits: Logits, batch: Batch, task: Task) -> Float[Array, " domains"]:
    """The mean cross-entropy of each domain's part of a balanced batch."""
    return by_domain(task.cross_entropy(logits, batch.labels), task).mean(1)


def with_offsets(logits: Logits, offsets: Logits | None) -> Logits:
    return logits if offsets is None else logits + offsets


def without_offsets(logits: Logits, batch: Batch) -> Logits:
    """The model's own part of `forward`'s logits, for a penalty on them."""
    return logits if batch.offsets is None else logits - batch.offsets


def forward(model: Classifier, batch: Batch) -> tuple[Features, Logits]:
    """The training pass without prompts: backbone, dropout and head.

    Args:
        model: The model that `Method.loss` was given.
        batch: Its batch, or one made from that with `_replace`.

    Returns:
        The features after dropout, (batch, width), and their logits, (batch, classes), with any offsets.

    Example:
        >>> import jax, numpy as np, pdg_jax
        >>> model = pdg_jax.create_model("erm", "", classes=5, image_size=16)
        >>> rows = np.array([0, 1])
        >>> batch = pdg_jax.Batch(np.zeros((2, 16, 16, 3)), rows, rows, jax.random.split(jax.random.key(0)))
        >>> features, logits = pdg_jax.forward(model, batch)
        >>> logits.shape
        (2, 5)
    """
    source, features = batch.feature_source, batch.features
    stale = source is not None and (source.backbone is not model.backbone or source.images is not batch.images)
    if features is None or stale:
        features = model.backbone(batch.images)
    features = model.drop(features, batch.keys)
    return features, with_offsets(model.head(features), batch.offsets)
