"""The training step: one jitted function of the state and a batch, which names no method."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdg_jax.config import Settings
from pdg_jax.data.images.colour import augment_colour
from pdg_jax.devices.mesh import Layout
from pdg_jax.errors import require
from pdg_jax.methods.base import Batch, State
from pdg_jax.methods.network import Network, rngs_for
from pdg_jax.models.classifier import Params, parameters
from pdg_jax.models.lora import is_attention, lora_parameters, lora_target, merged
from pdg_jax.training.miro import VARIANCES, miro, miro_parameters
from pdg_jax.training.optim import Optimizer

Metrics = dict[str, Array]


class TrainState(NamedTuple):
    # Updates done.
    step: Array
    params: Params
    optimizer: dict[str, Any]
    method: State
    # Each training image's cluster, for a method that discovers its domains.
    clusters: Array | None
    # The running mean of the finished model's parameters, where they change and `train.average` asks for it.
    average: Params
    # For MIRO, the first values of the backbone's parameters that change.
    anchor: Params


class Step:
    """`settings` are resolved: nothing in them is left to choose."""

    def __init__(self, network: Network, settings: Settings, layout: Layout, examples: int, slices: int = 1) -> None:
        self.settings, self.layout, self.examples, self.slices = settings, layout, examples, slices
        self.method, self.architecture = network.method, network.architecture
        names = [*network.shapes, *jax.eval_shape(self._option_parameters, jax.random.key(0))]
        self.optimizer = Optimizer.create(
            settings.optim, names, self._group, network.task.steps, self.architecture.depth
        )
        require(self.optimizer.rates or not self.method.takes_steps, "Every rate is 0, so nothing would be trained.")
        changing = {lora_target(name) if name.startswith("lora.") else name for name in self.optimizer.rates}
        self.task = dataclasses.replace(network.task, frozen=frozenset(network.shapes) - changing)
        self.network = dataclasses.replace(network, task=self.task)
        self.finished_names = list(dataclasses.replace(network, method=self.method.for_prediction()).shapes)

    def _option_parameters(self, key: Array) -> Params:
        model, params = self.settings.model, Params()
        if model.tune == "lora":
            params |= lora_parameters(self.architecture, model.lora_rank, rngs_for(key, 3))
        return params | (miro_parameters(self.architecture) if self.settings.train.miro else {})

    def _group(self, name: str) -> str:
        if name == VARIANCES:
            return "miro"
        if name.startswith("lora."):
            return self.method.group(lora_target(name))
        tune = self.settings.model.tune
        kept = name.startswith("backbone.") and (tune == "lora" or (tune == "attention" and not is_attention(name)))
        return "frozen" if kept else self.method.group(name)

    def _initial_state(self, key: Array, given: Params) -> TrainState:
        params = parameters(self.network.build(key)) | self._option_parameters(key) | given
        changing = {name: value for name, value in self.folded(params).items() if name not in self.task.frozen}
        anchor = {name: value for name, value in changing.items() if name.startswith("backbone.")}
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            params=params,
            optimizer=self.optimizer.initial_state(params),
            method=self.method.initial_state(self.task),
            clusters=jnp.zeros(self.examples, jnp.int32) if self.method.discovery else None,
            average=changing if self.settings.train.average != "none" else {},
            anchor=anchor if self.settings.train.miro else {},
        )

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        return self.layout.abstract(jax.eval_shape(self._initial_state, jax.random.key(0), {}))

    @functools.cached_property
    def shardings(self) -> TrainState:
        return self.layout.of_state(self.abstract_state)

    def initial_state(self, key: Array, given: Params) -> TrainState:
        """Made already sharded, so that no device ever holds all of it. `given` replace drawn parameters."""
        return self.layout.jit(self._initial_state, out_shardings=self.shardings)(key, self.layout.put_state(given))

    def folded(self, params: Params) -> Params:
        """The finished model's parameters: LoRA merged, prompts multiplied out, and training's own modules gone."""
        params = merged(params)
        params |= self.method.folded(self.network.bind(params))
        return {name: params[name] for name in self.finished_names}

    @functools.cached_property
    def compiled(self) -> Callable[[TrainState, dict[str, Array], Array], tuple[TrainState, Metrics]]:
        """The step on the loader's rows and the run's key. It uses up the state that it is given."""
        layout = self.layout
        return layout.jit(
            self._step,
            in_shardings=(self.shardings, layout.rows, layout.replicated),
            out_shardings=(self.shardings, layout.replicated),
            donate_argnums=0,
        )

    def _step(self, state: TrainState, rows: dict[str, Array], key: Array) -> tuple[TrainState, Metrics]:
        row_key, key = jax.random.split(jax.random.fold_in(key, state.step))
        pixels = augment_colour(rows["images"], rows["draws"], self.settings.data)
        batch = Batch(
            images=self.architecture.standardise(pixels),
            labels=rows["labels"],
            domains=rows["domains"] if state.clusters is None else state.clusters[rows["examples"]],
            keys=jax.random.split(row_key, len(pixels)),
        )
        return self.update(state, batch, key)

    def update(self, state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Metrics]:
        gradients, method_state, metrics = self.gradients(state, batch, key)
        reset = self.method.resets_optimizer(self.task, state.step)
        params, optimizer = self.optimizer.update(state.params, gradients, state.optimizer, state.step, reset)
        average = self._averaged(state.average, params, state.step)
        new = state._replace(
            step=state.step + 1, params=params, optimizer=optimizer, method=method_state, average=average
        )
        return new, metrics

    def gradients(self, state: TrainState, batch: Batch, key: Array) -> tuple[Params, State, Metrics]:
        prepare_key, loss_key = jax.random.split(key)
        batch = self.method.prepare(batch, self.task, prepare_key)
        differentiate = jax.grad(self._loss, has_aux=True)
        trainable = self.optimizer.trainable(state.params)
        if self.slices == 1:
            gradients, (method_state, metrics) = differentiate(trainable, state, batch, loss_key)
            return gradients, method_state, metrics

        def add_slice(total: Params, rows: Batch) -> tuple[Params, Metrics]:
            gradients, (_, metrics) = differentiate(trainable, state, rows, loss_key)
            return jax.tree.map(lambda sum, new: sum + new / self.slices, total, gradients), metrics

        # A slice takes every n-th row, so that each device has its share of it.
        slices = jax.tree.map(lambda rows: rows.reshape(-1, self.slices, *rows.shape[1:]).swapaxes(0, 1), batch)
        gradients, metrics = jax.lax.scan(add_slice, jax.tree.map(jnp.zeros_like, trainable), slices)
        return gradients, state.method, {name: values.mean() for name, values in metrics.items()}

    def _loss(
        self, trainable: Params, state: TrainState, batch: Batch, key: Array
    ) -> tuple[Array, tuple[State, Metrics]]:
        params = merged(state.params | trainable)
        model, weight, terms = self.network.bind(params), self.settings.train.miro, {}
        if weight:
            prompts = self.method.training_prompts(model, batch)
            pretrained = self.network.bind(state.params | state.anchor).backbone
            terms["miro"], features = miro(model.backbone, pretrained, params, batch.images, prompts)
            batch = batch._replace(features=features if prompts is None else None)
        loss, method_state, metrics = self.method.loss(model, state.method, batch, state.step, key)
        loss = loss + weight * terms["miro"] if weight else loss
        return loss, (method_state, {"loss": loss} | metrics | terms)

    def _averaged(self, average: Params, params: Params, step: Array) -> Params:
        """The uniform mean since `train.average_from` or, for SWAD, since the last evaluation."""
        if not average:
            return average
        train, folded = self.settings.train, self.folded(params)
        earlier = step % train.eval_every if train.average == "swad" else jnp.maximum(step + 1 - train.average_from, 0)
        return {
            name: jnp.where(earlier == 0, folded[name], mean + (folded[name] - mean) / (earlier + 1))
            for name, mean in average.items()
        }
