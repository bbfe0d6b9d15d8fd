"""What the prompt methods share: their parameters, and where their domains come from."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from flax import nnx
from jax import Array
from jaxtyping import Float

from pdg_jax.config import at_least, auto_or_at_least
from pdg_jax.errors import require
from pdg_jax.methods.base import Discovery, Method
from pdg_jax.models.backbone import Features, Images
from pdg_jax.models.classifier import Classifier, Task
from pdg_jax.models.layers import Perceptron
from pdg_jax.models.prompts import PromptGenerator, PromptTokens


@dataclass(frozen=True)
class PromptModel(Method):
    sliceable: ClassVar[bool] = True
    multilabel: ClassVar[bool] = True
    has_domain_prompts: ClassVar[bool] = True
    domains: Literal["given", "discovered"] = "given"
    generator: bool = False
    prompt_length: int = at_least(1, 4)
    factor_std: float = at_least(0, 0.02)
    # 0 means four times the backbone's width.
    adapter_width: int = at_least(0, 0)
    weights_per: Literal["token", "prompt"] = "token"
    weight_loss: float = at_least(0, 1.0)
    clusters: int = auto_or_at_least(1, 4)
    cluster_block: int = auto_or_at_least(1, 1)
    cluster_statistic: Literal["auto", "class_token", "patch_statistics"] = "class_token"
    centre_classes: bool = False
    # Until the first of these, a run that discovers its domains trains as plain ERM.
    cluster_epochs: tuple[int, ...] = (0, 5)

    def __post_init__(self) -> None:
        require(min(self.cluster_epochs, default=-1) >= 0, "method.cluster_epochs takes one epoch or more, from 0 up.")

    @property
    def discovery(self) -> Discovery | None:
        if self.domains == "given":
            return None
        blocks = (self.cluster_block,)
        return Discovery(self.clusters, blocks, self.cluster_epochs, self.cluster_statistic, self.centre_classes)

    def with_discovery(self, chosen: Discovery) -> Self:
        statistic: Any = chosen.statistic
        return replace(self, clusters=chosen.clusters, cluster_block=chosen.blocks[0], cluster_statistic=statistic)

    def finished(self) -> Self:
        """The trained model stores the prompts themselves, and not the generator's factors."""
        return replace(self, generator=False)

    def features_with(self, model: Classifier, images: Images, prompt: Float[Array, "length width"]) -> Features:
        """The features when every image gets `prompt` instead of the adapter's."""
        backbone, start = model.backbone, self.prompt_entry(model.backbone.depth)
        return backbone.encode(backbone.advance(backbone.embed(images), 0, start), prompt, start)

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        shape = (task.domains, self.prompt_length, task.token_width or task.width)
        prompts = PromptGenerator(*shape, self.factor_std, rngs) if self.generator else PromptTokens(*shape, rngs)
        outputs = task.domains * (self.prompt_length if self.weights_per == "token" else 1)
        adapter = Perceptron((task.width, self.adapter_width or 4 * task.width, outputs), rngs)
        return {"prompts": prompts, "adapter": adapter}
