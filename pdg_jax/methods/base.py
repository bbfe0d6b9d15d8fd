"""The contract between a method and the training step."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from flax import nnx
from jax import Array
from jaxtyping import Float, Int, Key, Shaped

from pdg_jax.models.classifier import Classifier, Logits, Params, Task
from pdg_jax.models.vit import Features, Images

State = dict[str, Any]
# The loss, the method's new state, and scalars to log.
Outcome = tuple[Float[Array, ""], State, dict[str, Array]]


class Batch(NamedTuple):
    """A global batch. With balanced sampling its rows come domain by domain, as many from each."""

    images: Images
    labels: Int[Array, " batch"]
    # Source domains, counted from 0; for a method that discovers its domains, the clusters.
    domains: Int[Array, " batch"]
    keys: Key[Array, " batch"]
    # Whatever `Method.prepare` adds, with one row for each image.
    extras: Any = None
    # The prompt-free features of `images`, if the step has had to compute them already. `forward` uses them.
    features: Features | None = None


class Prediction(NamedTuple):
    logits: Logits
    # What the head saw.
    features: Features
    # The adapter's weight for each source domain or cluster, if there is an adapter.
    domain_weights: Float[Array, "batch domains"] | None = None


@dataclass(frozen=True)
class Discovery:
    """When and how the training images are clustered into domains. Blocks count from 1, and epochs from 0.

    AUTO for the clusters or the block, and "auto" for the statistic, are settled before the first step.
    """

    clusters: int
    blocks: tuple[int, ...]
    # None means every epoch.
    epochs: tuple[int, ...] | None
    statistic: str = "class_token"
    centre_classes: bool = False


@dataclass(frozen=True)
class Method:
    """A training objective. Its fields are its hyper-parameters and become the config's `method` section.

    Only `loss` must be supplied. Everything here is traced by JAX, and does no I/O.
    """

    # The fewest source domains, and images of each in a batch, for which the loss is defined.
    min_domains: ClassVar[int] = 1
    min_rows: ClassVar[int] = 1
    # False for a method that only fits its head before the first step.
    takes_steps: ClassVar[bool] = True

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        raise NotImplementedError

    @property
    def pooled(self) -> bool:
        """Whether batches are drawn from all training images, rather than equally from each domain."""
        return self.discovery is not None

    @property
    def sliceable(self) -> bool:
        """Whether, after `prepare`, the loss is a mean over rows that leaves the state alone."""
        return False

    @property
    def discovery(self) -> Discovery | None:
        return None

    def with_discovery(self, chosen: Discovery) -> "Method":
        """This method with what its `discovery` left open settled. Needed only if that can be AUTO."""
        raise NotImplementedError

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        """Further modules, which become attributes of the model."""
        return {}

    def group(self, parameter: str) -> str:
        """A parameter's optimiser group: backbone, head, prompts, adapter or frozen."""
        module = parameter.partition(".")[0]
        return module if module in ("backbone", "prompts", "adapter") else "head"

    def initial_state(self, task: Task) -> State:
        """Arrays that the loss carries from step to step. They are checkpointed."""
        return {}

    def after_clustering(self, state: State, sizes: Int[Array, " clusters"]) -> State:
        return state

    def prepare(self, batch: Batch, task: Task, key: Array) -> Batch:
        """Work on the whole batch, such as mixing, before it may be cut into slices."""
        return batch

    def resets_optimizer(self, task: Task, step: Array) -> Array | bool:
        """Whether Adam's moments are cleared just before this step's update."""
        return False

    def predict(self, model: Classifier, images: Images) -> Prediction:
        features = model.backbone(images)
        return Prediction(model.head(features), features)

    def for_prediction(self) -> "Method":
        """The method whose modules and `predict` make the finished model. For most, the plain classifier."""
        return Method() if type(self).predict is Method.predict else self

    def folded(self, model: Classifier) -> Params:
        """Those parameters of `for_prediction()` that the training model holds in another form."""
        return {}

    def training_prompts(self, model: Classifier, batch: Batch) -> Float[Array, "batch length width"] | None:
        """The prompts under which MIRO compares the backbone with the pretrained one."""
        return None


def by_domain(rows: Shaped[Array, "batch *rest"], task: Task) -> Shaped[Array, "domains rows *rest"]:
    """A balanced batch's rows as (domains, rows of each, ...)."""
    return rows.reshape(task.domains, -1, *rows.shape[1:])


def domain_risks(logits: Logits, batch: Batch, task: Task) -> Float[Array, " domains"]:
    """The mean cross-entropy of each domain's part of a balanced batch."""
    return by_domain(task.cross_entropy(logits, batch.labels), task).mean(1)


def forward(model: Classifier, batch: Batch) -> tuple[Features, Logits]:
    """The training pass without prompts: the features after dropout, and their logits."""
    features = model.drop(model.backbone(batch.images) if batch.features is None else batch.features, batch.keys)
    return features, model.head(features)
