"""DoPrompt, EPVT and PLDG: one model with switches for the domain source, adapter, mixup and generator."""

import functools
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from pdg_jax.config import at_least
from pdg_jax.methods.base import Batch, Outcome, Prediction, State
from pdg_jax.methods.mixing import draw_partners, draw_share, mix
from pdg_jax.methods.prompts.base import PromptModel
from pdg_jax.models.classifier import Classifier, Task
from pdg_jax.models.prompts import adapt, weight_loss
from pdg_jax.models.vit import Images


@dataclass(frozen=True)
class DoPrompt(PromptModel):
    """Loss = L_prompt + adapted_loss * L_adapt + weight_loss * L_w, from three passes.

    1. The image, mixed with one of another domain if `mixup` is on, with its own domain's prompt: L_prompt.
    2. The image alone, with no gradient or dropout. The adapter weighs the prompts from this feature: L_w.
    3. The image with that weighted prompt: L_adapt. Prediction is passes 2 and 3.
    """

    adapter: bool = True
    adapted_loss: float = at_least(0, 1.0)
    mixup: bool = False
    mixup_alpha: float = at_least(1e-3, 0.2)
    mix_prompts: bool = False
    # What is averaged over the domains to predict without an adapter. The two papers differ.
    average: Literal["logits", "prompts"] = "logits"

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        modules = super().modules(task, rngs)
        return modules if self.adapter else {"prompts": modules["prompts"]}

    def prepare(self, batch: Batch, task: Task, key: Array) -> Batch:
        if not self.mixup:
            return batch
        partner_key, share_key = jax.random.split(key)
        partners = draw_partners(batch.domains, partner_key)
        return batch._replace(extras=mix(batch, partners, draw_share(self.mixup_alpha, share_key)))

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        backbone, prompts, mixture = model.backbone, model.prompts(), batch.extras
        tokens = backbone.embed(batch.images)
        own = prompts[batch.domains]
        if self.mixup and self.mix_prompts:
            share = mixture.share[:, None, None]
            own = share * own + (1 - share) * prompts[mixture.domains]
        passes = [(backbone.embed(mixture.images) if self.mixup else tokens, own)]
        terms = {}
        if self.adapter:
            adapted, scores = adapt(model.adapter, jax.lax.stop_gradient(backbone.encode(tokens)), prompts)
            terms["weight_loss"] = weight_loss(scores, batch.domains)
            if self.adapted_loss:
                passes.append((tokens, adapted))

        # Passes 1 and 3 run as one batch. Interleaving their rows keeps each on the device that holds its image.
        inputs = jnp.stack([jnp.concatenate(each, axis=1) for each in passes], axis=1)
        features = backbone.encode(inputs.reshape(-1, *inputs.shape[2:])).reshape(*inputs.shape[:2], -1)
        logits = [model.head(model.drop(features[:, draw], batch.keys, draw)) for draw in range(len(passes))]

        cross_entropy = model.task.cross_entropy
        first = functools.partial(mixture.cross_entropy, model.task) if self.mixup else cross_entropy
        terms["prompt_loss"] = first(logits[0], batch.labels).mean()
        if len(passes) == 2:
            terms["adapted_loss"] = cross_entropy(logits[1], batch.labels).mean()
        factors = {"prompt_loss": 1.0, "adapted_loss": self.adapted_loss, "weight_loss": self.weight_loss}
        total = jnp.stack([factors[name] * term for name, term in terms.items()]).sum()
        return total, state, terms | {"prompt_norm": jnp.linalg.norm(prompts, axis=-1).mean()}

    def predict(self, model: Classifier, images: Images) -> Prediction:
        backbone, prompts = model.backbone, model.prompts()
        tokens = backbone.embed(images)
        if self.adapter:
            adapted, scores = adapt(model.adapter, backbone.encode(tokens), prompts)
            features = backbone.encode(tokens, adapted)
            return Prediction(model.head(features), features, jax.nn.softmax(scores, axis=1).mean(2))
        shared = prompts if self.average == "logits" else prompts.mean(0, keepdims=True)
        # The head is affine, so the mean feature gives the mean logits.
        features = jnp.stack([backbone.encode(tokens, prompt) for prompt in shared]).mean(0)
        return Prediction(model.head(features), features)


@dataclass(frozen=True)
class EPVT(DoPrompt):
    """DoPrompt with generated prompts, and mixup in pass 1."""

    generator: bool = True
    mixup: bool = True
    average: Literal["logits", "prompts"] = "prompts"


@dataclass(frozen=True)
class PLDG(EPVT):
    """EPVT on clusters of early features, in place of domain labels."""

    domains: Literal["given", "discovered"] = "discovered"
