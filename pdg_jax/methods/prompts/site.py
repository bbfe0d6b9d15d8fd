"""The model that `adapt --site-prompt` produces: h(f(x, P)) with one prompt, in one pass and with no adapter."""

from dataclasses import dataclass
from typing import ClassVar

from flax import nnx

from pdg_jax.config import at_least
from pdg_jax.methods.base import Method, Prediction
from pdg_jax.models.backbone import Images, Tokens
from pdg_jax.models.classifier import Classifier, Task
from pdg_jax.models.prompts import PromptTokens


@dataclass(frozen=True)
class SitePrompt(Method):
    """It has no loss, so it is not among the methods that a config can name."""

    NAME: ClassVar[str] = "site_prompt"
    PARAMETER: ClassVar[str] = "site_prompt.tokens"

    prompt_length: int = at_least(1, 4)
    prompt_width: int = at_least(1, 1)
    # The prompt is appended after this many blocks.
    entry_block: int = at_least(0, 0)

    def modules(self, task: Task, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        return {"site_prompt": PromptTokens(1, self.prompt_length, self.prompt_width, rngs)}

    def prompt_entry(self, depth: int) -> int:
        return self.entry_block

    def enter(self, model: Classifier, images: Images) -> Tokens:
        """The part of the forward pass that the prompt does not change."""
        return model.backbone.advance(model.backbone.embed(images), 0, self.entry_block)

    def finish(self, model: Classifier, tokens: Tokens) -> Prediction:
        features = model.backbone.encode(tokens, model.site_prompt()[0], self.entry_block)
        return Prediction(model.head(features), features)

    def predict(self, model: Classifier, images: Images) -> Prediction:
        return self.finish(model, self.enter(model, images))
