"""DoPrompt's idea at about the cost of ERM."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from pdg_jax.config import AUTO, at_least, auto_or_at_least
from pdg_jax.errors import require
from pdg_jax.methods.base import Batch, Outcome, Prediction, State, with_offsets
from pdg_jax.methods.prompts.base import PromptModel
from pdg_jax.models.backbone import Features, Images, TokenBackbone, Tokens
from pdg_jax.models.classifier import Classifier
from pdg_jax.models.kernels import standardise_tokens
from pdg_jax.models.prompts import adapt, weight_loss
from pdg_jax.models.vit import ViT


@dataclass(frozen=True)
class FastPrompt(PromptModel):
    """Loss = CE(f(x, P[d] or Q)) + weight_loss * L_w, from one pass.

    Each image gets its domain's prompt or the adapted one at random, so the first term is an unbiased estimate of
    (L_prompt + L_adapt) / 2. The adapter reads the class token after `entry_block` blocks, where the prompts then
    enter; by default after a third of them. With `entry_block` 0 it reads a full prompt-free pass, as in DoPrompt.
    """

    entry_block: int = auto_or_at_least(0, AUTO)
    # Half of DoPrompt's, because the cross-entropy is halved too.
    weight_loss: float = at_least(0, 0.5)

    def prompt_entry(self, depth: int) -> int:
        start = depth // 3 if self.entry_block == AUTO else self.entry_block
        require(start < depth, f"method.entry_block must be below the backbone's {depth} blocks.")
        return start

    def _enter(self, backbone: TokenBackbone, images: Images) -> tuple[Tokens, int, Features]:
        """The tokens to which the prompts are appended, the block that they enter, and the adapter's input."""
        start = self.prompt_entry(backbone.depth)
        tokens = backbone.advance(backbone.embed(images), 0, start)
        if not start:
            return tokens, start, jax.lax.stop_gradient(backbone.encode(tokens))
        summary = backbone.summary(tokens) if isinstance(backbone, ViT) else tokens[:, 0]
        # The residual stream's scale differs from block to block and from backbone to backbone.
        return tokens, start, jax.lax.stop_gradient(standardise_tokens(summary, 1e-6)[0])

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        prompts = model.prompts()
        tokens, start, summary = self._enter(model.backbone, batch.images)
        adapted, scores = adapt(model.adapter, summary, prompts)
        own = jax.vmap(lambda row_key: jax.random.bernoulli(jax.random.fold_in(row_key, 1)))(batch.keys)
        features = model.backbone.encode(tokens, jnp.where(own[:, None, None], prompts[batch.domains], adapted), start)
        logits = with_offsets(model.head(model.drop(features, batch.keys)), batch.offsets)
        terms = {
            "prompt_loss": model.task.cross_entropy(logits, batch.labels).mean(),
            "weight_loss": weight_loss(scores, batch.domains),
        }
        return terms["prompt_loss"] + self.weight_loss * terms["weight_loss"], state, terms

    def predict(self, model: Classifier, images: Images) -> Prediction:
        tokens, start, summary = self._enter(model.backbone, images)
        adapted, scores = adapt(model.adapter, summary, model.prompts())
        features = model.backbone.encode(tokens, adapted, start)
        return Prediction(model.head(features), features, jax.nn.softmax(scores, axis=1).mean(2))
