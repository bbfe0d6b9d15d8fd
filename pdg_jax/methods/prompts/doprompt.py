"""DoPrompt (Zheng and others, 2022; arXiv 2208.08914): a prompt for each domain, and an adapter that mixes them.

With f the backbone, h the head, P[k] the prompt of domain k, and an image x of class y from domain d:

    z = f(x)                                the features without a prompt; no gradient goes back through them
    w = softmax over domains of adapter(z)
    Q = sum_k w[k] P[k]                     the image's own prompt

    L_prompt = CE(h(f(x, P[d])), y)
    L_adapt  = CE(h(f(x, Q)), y)
    L_w      = BCE(w, one_hot(d))

    loss = L_prompt + adapted_loss * L_adapt + weight_loss * L_w

Prediction is h(f(x, Q)), so it needs no domain. EPVT, PLDG and the papers' ablations change this class's switches.

The gate is not in the papers, and only the recommended recipe turns it on. Every f(x, P) above becomes

    z + g (f(x, P) - z)                     with one learned number g, and the gradient going through z too

g starts at 0, so the model starts as the pretrained one, and the prompts take effect only as training raises g.
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from pdg_jax.config import at_least
from pdg_jax.methods.base import Batch, Outcome, Prediction, State, with_offsets
from pdg_jax.methods.mixing import draw_partners, draw_share, mix
from pdg_jax.methods.prompts.base import PromptModel
from pdg_jax.models.backbone import Features, Images, Prompt, Tokens, with_prompt
from pdg_jax.models.classifier import Classifier, Logits, Task
from pdg_jax.models.prompts import AdapterScores, Prompts, adapt, weight_loss


@dataclass(frozen=True)
class DoPrompt(PromptModel):
    adapter: bool = True
    adapted_loss: float = at_least(0, 1.0)
    # EPVT's mixup, in L_prompt; see epvt.py.
    mixup: bool = False
    mixup_alpha: float = at_least(1e-3, 0.2)
    mix_prompts: bool = False
    # What is averaged over the domains to predict without an adapter. The two papers differ.
    average: Literal["logits", "prompts"] = "logits"
    gate: bool = False

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        if self.gate:
            return self._gated_loss(model, state, batch)
        if not (self.adapter and self.adapted_loss):
            return self._loss_without_l_adapt(model, state, batch)
        x, prompts = model.backbone.embed(batch.images), model.prompts()

        z = jax.lax.stop_gradient(model.backbone.encode(x))
        q, scores = adapt(model.adapter, z, prompts)
        with_own, with_q = classify_together(model, batch, self._own_inputs(model, batch, x, prompts), (x, q))

        l_prompt = self._l_prompt(model.task, batch, with_own).mean()
        l_adapt = self._l_adapt(model.task, batch, with_q).mean()
        l_w = weight_loss(scores, batch.domains)

        terms = {"prompt_loss": l_prompt, "adapted_loss": l_adapt, "weight_loss": l_w}
        return l_prompt + self.adapted_loss * l_adapt + self.weight_loss * l_w, state, terms | _norm_of(prompts)

    def predict(self, model: Classifier, images: Images) -> Prediction:
        x, prompts = model.backbone.embed(images), model.prompts()
        if not self.adapter:
            return self._predict_without_adapter(model, x, prompts)
        z = model.backbone.encode(x)
        q, scores = adapt(model.adapter, z, prompts)
        features = self._apply_gate(model, z, model.backbone.encode(x, q))
        return Prediction(model.head(features), features, jax.nn.softmax(scores, axis=1).mean(2))

    # L_prompt, with mixup or without.

    def prepare(self, batch: Batch, task: Task, key: Array) -> Batch:
        if not self.mixup:
            return batch
        partner_key, share_key = jax.random.split(key)
        partners = draw_partners(batch.domains, partner_key)
        return batch._replace(extras=mix(batch, partners, draw_share(self.mixup_alpha, share_key)))

    def _own_inputs(self, model: Classifier, batch: Batch, x: Tokens, prompts: Prompts) -> tuple[Tokens, Prompt]:
        """The inputs of L_prompt: each image's tokens, mixed if `mixup` is set, and the prompt of its own domain."""
        own, mixture = prompts[batch.domains], batch.extras
        if not self.mixup:
            return x, own
        if self.mix_prompts:
            share = mixture.share[:, None, None]
            own = share * own + (1 - share) * prompts[mixture.domains]
        return model.backbone.embed(mixture.images), own

    def _l_prompt(self, task: Task, batch: Batch, logits: Logits) -> Float[Array, " batch"]:
        if self.mixup:
            return batch.extras.cross_entropy(task, with_offsets(logits, batch.extras.offsets), batch.labels)
        return self._l_adapt(task, batch, logits)

    def _l_adapt(self, task: Task, batch: Batch, logits: Logits) -> Float[Array, " batch"]:
        return task.cross_entropy(with_offsets(logits, batch.offsets), batch.labels)

    # The gate.

    @property
    def always_prompted(self) -> bool:
        return not self.gate

    def _gated_loss(self, model: Classifier, state: State, batch: Batch) -> Outcome:
        """Each image trains on L_prompt or on L_adapt, chosen at random, so that two passes suffice:

            1. own  = true with probability 1 / (1 + adapted_loss), and always without an adapter
            2. z'   = z + g (f(x, P) - z),  with P = P[d] if own, and otherwise Q
            3. loss = CE(h(z'), y) + weight_loss * L_w

        With mixup, an image that takes L_prompt is mixed, in z too, and so is its label.
        """
        prompts = model.prompts()
        own = self._choose_paths(batch)
        features, scores = self._gated_features(model, batch, prompts, own)

        logits = model.head(model.drop(features, batch.keys))
        l_prompt, l_adapt = self._l_prompt(model.task, batch, logits), self._l_adapt(model.task, batch, logits)
        l_chosen = jnp.where(own, l_prompt, l_adapt).mean()
        l_w = jnp.zeros(()) if scores is None else weight_loss(scores, batch.domains)

        terms = {"prompt_loss": l_chosen, "weight_loss": l_w, "gate": model.prompts.gate[0]}
        return l_chosen + self.weight_loss * l_w, state, terms | _norm_of(prompts)

    def _choose_paths(self, batch: Batch) -> Bool[Array, " batch"]:
        """Whether each image takes L_prompt. The key is folded with 2 because dropout uses 0 and 1."""
        probability = 1 / (1 + self.adapted_loss) if self.adapter else 1.0
        return jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, 2), probability))(batch.keys)

    def _gated_features(
        self, model: Classifier, batch: Batch, prompts: Prompts, own: Bool[Array, " batch"]
    ) -> tuple[Features, AdapterScores | None]:
        """z' for each image, and the adapter's scores if there is an adapter."""
        x = model.backbone.embed(batch.images)
        own_x, prompt = self._own_inputs(model, batch, x, prompts)
        x = jnp.where(own[:, None, None], own_x, x)
        z, scores = model.backbone.encode(x), None
        if self.adapter:
            q, scores = adapt(model.adapter, jax.lax.stop_gradient(z), prompts)
            prompt = jnp.where(own[:, None, None], prompt, q)
        return self._apply_gate(model, z, model.backbone.encode(x, prompt)), scores

    def _apply_gate(self, model: Classifier, z: Features, prompted: Features) -> Features:
        return z + model.prompts.gate[...] * (prompted - z) if self.gate else prompted

    def features_with(self, model: Classifier, images: Images, prompt: Float[Array, "length width"]) -> Features:
        prompted = super().features_with(model, images, prompt)
        return self._apply_gate(model, model.backbone(images), prompted) if self.gate else prompted

    # The ablations.

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        modules: dict[str, Any] = super().modules(task, rngs)
        if self.gate:
            # It is stored with the prompts, so that it has their learning rate.
            modules["prompts"].gate = nnx.Param(jnp.zeros(1))
        return modules if self.adapter else {"prompts": modules["prompts"]}

    def _loss_without_l_adapt(self, model: Classifier, state: State, batch: Batch) -> Outcome:
        x, prompts = model.backbone.embed(batch.images), model.prompts()
        (with_own,) = classify_together(model, batch, self._own_inputs(model, batch, x, prompts))
        l_prompt = self._l_prompt(model.task, batch, with_own).mean()
        terms = {"prompt_loss": l_prompt} | _norm_of(prompts)
        if not self.adapter:
            return l_prompt, state, terms
        _, scores = adapt(model.adapter, jax.lax.stop_gradient(model.backbone.encode(x)), prompts)
        l_w = weight_loss(scores, batch.domains)
        return l_prompt + self.weight_loss * l_w, state, terms | {"weight_loss": l_w}

    def _predict_without_adapter(self, model: Classifier, x: Tokens, prompts: Prompts) -> Prediction:
        shared = prompts if self.average == "logits" else prompts.mean(0, keepdims=True)
        # The head is affine, so the mean feature gives the mean logits.
        features = jnp.stack([model.backbone.encode(x, prompt) for prompt in shared]).mean(0)
        if self.gate:
            features = self._apply_gate(model, model.backbone.encode(x), features)
        return Prediction(model.head(features), features)


def classify_together(model: Classifier, batch: Batch, *passes: tuple[Tokens, Prompt]) -> list[Logits]:
    """h(dropout(f(x, P))) for each pair (x, P), run as one large batch, which is faster than one after another.

    The passes' rows are interleaved, so that each stays on the device that holds its image.
    """
    inputs = jnp.stack([with_prompt(tokens, prompt) for tokens, prompt in passes], axis=1)
    features = model.backbone.encode(inputs.reshape(-1, *inputs.shape[2:])).reshape(*inputs.shape[:2], -1)
    return [model.head(model.drop(features[:, index], batch.keys, draw=index)) for index in range(len(passes))]


def _norm_of(prompts: Prompts) -> dict[str, Array]:
    return {"prompt_norm": jnp.linalg.norm(prompts, axis=-1).mean()}
