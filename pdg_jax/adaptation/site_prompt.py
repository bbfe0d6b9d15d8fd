"""Learning a prompt for one site, on the frozen backbone and head."""

import dataclasses
import math

import jax
import numpy as np
import optax
from jax import Array

from pdg_jax.adaptation.refits import fit_refit
from pdg_jax.adaptation.site import Site, read_again
from pdg_jax.errors import UserError, require
from pdg_jax.inference.predictor import VIEWS
from pdg_jax.inference.trained import TrainedModel
from pdg_jax.methods.base import Prediction
from pdg_jax.methods.prompts.site import SitePrompt
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.arrays import Params
from pdg_jax.scoring.table import PredictionTable

EPOCHS, BATCH_SIZE = 5, 10
# Adam's initial learning rate, as a share of the prompt's standard deviation. It decays to zero.
RELATIVE_RATE = 0.1
# The images' tokens are held in memory.
MOST_BYTES = 4_000_000_000


def require_promptable(trained: TrainedModel, labelled: int) -> None:
    predictor = trained.predictor
    require(not predictor.has_own_code, "--site-prompt cannot be combined with a method's own `predict`.")
    require(predictor.members == 1, "--site-prompt needs a single model, and this is an ensemble.")
    require(not predictor.multilabel, "--site-prompt needs one label for each image.")
    views, architecture = 1 + len(VIEWS[predictor.flips]), predictor.architecture
    if not isinstance(architecture, Architecture):
        raise UserError("--site-prompt needs a backbone with tokens, such as a ViT. This model's is a ResNet.")
    require(labelled, "--site-prompt needs labelled images.")
    most = MOST_BYTES // (4 * views * architecture.tokens * architecture.width)
    require(labelled <= most, f"With this model, --site-prompt takes up to {most:,} labelled images, not {labelled:,}.")


class PromptLearner:
    """Holds the tokens of some of the site's images, and of their flips, at the block where the prompt enters.

    Positions count within `rows`.
    """

    def __init__(self, trained: TrainedModel, site: Site, rows: np.ndarray) -> None:
        method, prompt = _initial_prompt(trained, site)
        predictor = dataclasses.replace(trained.predictor, method={"name": method.NAME, **dataclasses.asdict(method)})
        params = {name: trained.params[name] for name in predictor.spec.shapes if name != method.PARAMETER}
        params[method.PARAMETER] = np.zeros((1, method.prompt_length, method.prompt_width), np.float32)
        # The distances were fitted on features that the prompt changes.
        calibration = dataclasses.replace(trained.calibration, whitening=None, centres=None, farthest=None)
        self.model = dataclasses.replace(trained, predictor=predictor, params=params, calibration=calibration)

        def enter(params: Params, images: Array) -> Array:
            views = predictor.views(images)
            tokens = method.enter(predictor.spec.bind(params), views.reshape(-1, *views.shape[2:]))
            return tokens.reshape(*views.shape[:2], *tokens.shape[1:])

        def finish(prompt: Array, params: Params, tokens: Array) -> Prediction:
            outputs = method.finish(predictor.spec.bind(params | {method.PARAMETER: prompt}), tokens)
            return outputs._replace(logits=outputs.logits / calibration.temperature)

        def loss(prompt: Array, params: Params, tokens: Array, labels: Array, scale: Array, bias: Array) -> Array:
            logits = scale * finish(prompt, params, tokens).logits + bias
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        self.finish, self.gradient = trained.layout.jit(finish), trained.layout.jit(jax.grad(loss))
        self.images, self.batch_size = site.images.take(rows), trained.layout.round_up(BATCH_SIZE)
        self.tokens = self.model.run(read_again(trained, site, rows), enter)
        self.initial = _typical_tokens(self.tokens[:, 0], method.prompt_length) if prompt is None else prompt
        self.unfitted = self.embed(self._with_prompt(self.initial))

    def _with_prompt(self, prompt: np.ndarray) -> TrainedModel:
        return dataclasses.replace(self.model, params=self.model.params | {SitePrompt.PARAMETER: prompt})

    def embed(self, model: TrainedModel) -> PredictionTable:
        """All the images, under the prompt of a model that `learn` gave."""
        tokens, prompt = self.tokens.reshape(-1, *self.tokens.shape[2:]), model.params[SitePrompt.PARAMETER]
        batches = np.resize(np.arange(len(tokens)), (math.ceil(len(tokens) / self.batch_size), self.batch_size))
        parts = [
            jax.device_get(self.finish(prompt, self.model.placed, model.layout.put_rows(tokens[each])))
            for each in batches
        ]

        def mean_over_views(*rows: np.ndarray) -> np.ndarray:
            return np.concatenate(rows)[: len(tokens)].reshape(*self.tokens.shape[:2], -1).mean(1)

        outputs = jax.tree.map(mean_over_views, *parts)
        return dataclasses.replace(self.images.with_logits(outputs.logits), features=outputs.features, distances=None)

    def learn(self, positions: np.ndarray) -> TrainedModel:
        """A bias and a temperature are fitted first, so that the prompt learns only what they cannot."""
        refit, rng = fit_refit("temperature", self.unfitted, positions), np.random.default_rng(0)
        steps = max(EPOCHS * len(positions) // self.batch_size, 1)
        order = np.resize([rng.permutation(positions) for _ in range(EPOCHS)], (steps, self.batch_size))
        optimiser = optax.adam(optax.cosine_decay_schedule(RELATIVE_RATE * float(self.initial.std()), steps))
        prompt, state, update = self.initial, optimiser.init(self.initial), jax.jit(optimiser.update)
        for batch in order:
            views = rng.integers(self.tokens.shape[1], size=len(batch))
            rows = self.model.layout.put_rows((self.tokens[batch, views], self.images.labels[batch]))
            gradient = self.gradient(prompt, self.model.placed, *rows, refit.scale, refit.bias)
            change, state = update(np.asarray(gradient), state)
            prompt = prompt + np.asarray(change)
        return self._with_prompt(prompt)


def _initial_prompt(trained: TrainedModel, site: Site) -> tuple[SitePrompt, np.ndarray | None]:
    """The adapter's mean prompt at this site, where the model's prompts enter.

    A model with no prompts gets them for its last third only, which costs a third as much. So does one with a gate,
    since its own prompts were trained to be scaled down by the gate.
    """
    method, architecture = trained.predictor.spec.method, trained.predictor.architecture
    assert isinstance(architecture, Architecture)
    if isinstance(method, SitePrompt):
        return method, trained.params[method.PARAMETER]
    if not method.has_domain_prompts or "prompts.gate" in trained.params:
        return SitePrompt(prompt_width=architecture.width, entry_block=2 * architecture.depth // 3), None
    mean = np.average(trained.params["prompts.tokens"], axis=0, weights=site.domain_weights).astype(np.float32)
    return SitePrompt(len(mean), architecture.width, method.prompt_entry(architecture.depth)), mean[None]


def _typical_tokens(tokens: np.ndarray, count: int) -> np.ndarray:
    """The site's mean token at a few places. Unlike random tokens, these hardly disturb the model."""
    places = np.linspace(0, tokens.shape[1], count + 2).astype(int)[1:-1]
    return tokens[:, places].mean(0, keepdims=True)
