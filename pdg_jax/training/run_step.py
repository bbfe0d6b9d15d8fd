"""The training step of a run: that of `make_train_step`, extended by the options of a config.

Before it come colour augmentation and each image's cluster; inside it, LoRA and MIRO; after it, weight averaging.
A run whose first clustering comes after step 0 trains as plain ERM until then.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from pdg_jax.config import Settings, TrainConfig
from pdg_jax.data.images.colour import augment_colour
from pdg_jax.data.loader import DRAWS
from pdg_jax.devices.mesh import Layout
from pdg_jax.errors import require
from pdg_jax.methods.base import Batch, Loss, Method
from pdg_jax.methods.erm import ERM
from pdg_jax.methods.model import Model, ModelSpec, rngs_for
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.arrays import Params, arrays_of, parameters, variables, within
from pdg_jax.models.lora import LoRA, changed_by, is_attention
from pdg_jax.models.resnet import StoredStatistic
from pdg_jax.training.budget import erm_steps
from pdg_jax.training.miro import Variances, with_miro
from pdg_jax.training.optim import create_optimizer, rates_of
from pdg_jax.training.step import Metrics, TrainState, TrainStep

# The host runs this many steps ahead, which keeps the device fed and still lets a signal be answered soon.
AHEAD = 2


class RunState(TrainState):
    # Each training image's cluster, for a method that discovers its domains.
    clusters: Array | None
    # The running mean of the finished model's arrays, where they change and `train.average` asks for it.
    average: Params
    # For MIRO, the initial values of the backbone's parameters that change.
    anchor: Params


CompiledStep = Callable[[RunState, dict[str, Array], Array], tuple[RunState, Metrics]]


class RunStep:
    """`settings` must be resolved, with no AUTO left. `examples` counts the training images."""

    def __init__(self, spec: ModelSpec, settings: Settings, layout: Layout, examples: int) -> None:
        self.spec, self.settings, self.layout, self.examples = spec, settings, layout, examples
        self.method, self.architecture = spec.method, spec.architecture
        model = nnx.eval_shape(lambda shapes: self._build(jax.random.key(0), shapes), spec.backbone_shapes)
        rates = rates_of(settings.optim, parameters(model), self._group, self.architecture.depth)
        require(rates or not self.method.takes_steps, "Every learning rate is 0, so nothing would be trained.")
        frozen = frozenset(parameters(model)) - {changed_by(name) for name in rates}
        frozen |= frozenset(arrays_of(model, StoredStatistic))
        self.task = model.task = dataclasses.replace(model.task, frozen=frozen)
        optimizer = create_optimizer(settings.optim, rates, self.task.steps)
        self.trainable, slice_size = list(rates), settings.runtime.slice_size
        self.train_step = TrainStep(model, optimizer, self.trainable, layout, slice_size, settings.seed)
        self.erm_steps = erm_steps(self.method, self.task.steps_per_epoch)
        self._finished_names = list(dataclasses.replace(spec, method=self.method.finished()).shapes)
        self.compiled_finished: Callable[[RunState], Params] = layout.jit(self.finished)

    def with_runtime(self, slice_size: int, remat: bool) -> "RunStep":
        """The same step, with these two `runtime` keys changed."""
        runtime = dataclasses.replace(self.settings.runtime, slice_size=slice_size, remat=remat)
        spec = dataclasses.replace(self.spec, kernels=dataclasses.replace(self.spec.kernels, remat=remat))
        return RunStep(spec, dataclasses.replace(self.settings, runtime=runtime), self.layout, self.examples)

    def _build(self, key: Array, pretrained: Params) -> Model:
        model: Any = self.spec.build(key, pretrained)
        if self.settings.model.tune == "lora":
            assert isinstance(self.architecture, Architecture)
            model.lora = LoRA(self.architecture, self.settings.model.lora_rank, rngs_for(key, "lora"))
        if self.settings.train.miro:
            model.miro = Variances(self.architecture)
        return model

    def _group(self, name: str) -> str:
        tune = self.settings.model.tune
        if name == "miro.variances":
            return "miro"
        if name.startswith("backbone.") and (tune == "lora" or (tune == "attention" and not is_attention(name))):
            return "frozen"
        return self.method.group(changed_by(name))

    def _initial_state(self, key: Array, given: Params) -> RunState:
        model = self._build(key, within("backbone", given))
        params = {name: given.get(name, initial) for name, initial in parameters(model).items()}
        core = self.train_step.initial_state(params, variables(model))
        changing = {
            name: value
            for name, value in self.finished(core).items()
            if name not in self.task.frozen and jnp.issubdtype(value.dtype, jnp.floating)
        }
        anchor = {name: value for name, value in changing.items() if name.startswith("backbone.")}
        return RunState(
            **vars(core),
            clusters=jnp.zeros(self.examples, jnp.int32) if self.method.discovery else None,
            average=changing if self.settings.train.average != "none" else {},
            anchor=anchor if self.settings.train.miro else {},
        )

    @functools.cached_property
    def abstract_state(self) -> RunState:
        given = {f"backbone.{name}": shape for name, shape in self.spec.backbone_shapes.items()}
        return self.layout.abstract(jax.eval_shape(self._initial_state, jax.random.key(0), given))

    @functools.cached_property
    def abstract_arguments(self) -> tuple[RunState, dict[str, Any], Any]:
        """The shapes of what `compiled` takes: the state, the loader's rows and the run's key."""
        batch, side, key = (
            self.settings.train.batch_size,
            self.architecture.image_size,
            jax.eval_shape(jax.random.key, 0),
        )
        shaped = functools.partial(jax.ShapeDtypeStruct, sharding=self.layout.rows)
        rows = {name: shaped((batch,), jnp.int32) for name in ("examples", "labels", "domains")}
        rows |= {"images": shaped((batch, side, side, 3), jnp.uint8), "draws": shaped((batch, DRAWS), jnp.float32)}
        if self.task.known_labels:
            rows["labels"] = shaped((batch, self.task.classes), jnp.int32)
        if self.settings.train.debias not in ("off", "auto"):
            rows["offsets"] = shaped((batch, self.task.classes), jnp.float32)
        return self.abstract_state, rows, jax.ShapeDtypeStruct((), key.dtype, sharding=self.layout.replicated)

    @functools.cached_property
    def shardings(self) -> RunState:
        return self.layout.of_state(self.abstract_state)

    def initial_state(self, key: Array, given: Params) -> RunState:
        """The state is created sharded, so that no device ever holds all of it.

        `given` replace randomly initialised parameters. They include all of the backbone, or none of it.
        """
        return self._compiled_initial_state(key, self.layout.put_state(given))

    @functools.cached_property
    def _compiled_initial_state(self) -> Callable[[Array, Params], RunState]:
        return self.layout.jit(self._initial_state, out_shardings=self.shardings)

    def finished(self, state: TrainState) -> Params:
        """The arrays of the trained model: LoRA is merged, and modules that only serve training are dropped."""
        model = self._merged(self.train_step.bind(state.params | state.variables))
        arrays = parameters(model) | variables(model)
        if self.method.has_domain_prompts:
            # Weight averaging needs the prompts themselves: the means of a generator's factors give another prompt.
            arrays["prompts.tokens"] = model.prompts()
        return {name: arrays[name] for name in self._finished_names}

    def _merged(self, model: Any) -> Any:
        if self.settings.model.tune == "lora":
            model.lora.merge_into(model.backbone)
        return model

    def loss(self, state: RunState, method: Method | None = None) -> Loss:
        """The loss of `method`, by default the run's, with MIRO's penalty, on the backbone with LoRA merged."""
        method = method or self.method
        loss: Any = method.loss
        if self.settings.train.miro:
            pretrained = self.train_step.bind(state.params | state.variables | state.anchor).backbone
            loss = with_miro(method, self.settings.train.miro, pretrained)
        return lambda model, *arguments: loss(self._merged(model), *arguments)

    def update(self, state: RunState, batch: Batch, key: Array) -> tuple[RunState, Metrics]:
        state, metrics = self.train_step.update(state, batch, key, self.loss(state))
        if state.average:
            average = _updated_average(state.average, self.finished(state), state.step, self.settings.train)
            state = state.replace(average=average)
        return state, metrics

    def erm_update(self, state: RunState, batch: Batch, key: Array) -> tuple[RunState, Metrics]:
        """A step before the first clustering. It is not averaged, and the prompts and the adapter get no weight decay.

        The last such step clears the optimiser. Adam's count would otherwise be too high for their empty moments, and
        their first updates several times too large.
        """
        unused = {name: value for name, value in state.params.items() if name.startswith(("prompts.", "adapter."))}
        state, metrics = self.train_step.update(state, batch, key, self.loss(state, ERM()))
        optimizer = jax.tree.map(lambda moment: jnp.where(state.step == self.erm_steps, 0, moment), state.optimizer)
        return state.replace(params=state.params | unused, optimizer=optimizer), metrics

    @functools.cached_property
    def compiled(self) -> CompiledStep:
        """The method's step on the loader's rows and the run's key. The state is donated; do not reuse it."""
        return self._compile(self.update)

    @functools.cached_property
    def compiled_erm(self) -> CompiledStep:
        return self._compile(self.erm_update)

    def _compile(self, update: Callable[[RunState, Batch, Array], tuple[RunState, Metrics]]) -> CompiledStep:
        def step(state: RunState, rows: dict[str, Array], key: Array) -> tuple[RunState, Metrics]:
            return update(state, *self._batch(state, rows, key))

        layout = self.layout
        inputs, outputs = (self.shardings, layout.rows, layout.replicated), (self.shardings, layout.replicated)
        return layout.jit(step, in_shardings=inputs, out_shardings=outputs, donate_argnums=0)

    def _batch(self, state: RunState, rows: dict[str, Array], key: Array) -> tuple[Batch, Array]:
        pixels = augment_colour(rows["images"], rows["draws"], self.settings.data)
        domains = rows["domains"] if state.clusters is None else state.clusters[rows["examples"]]
        batch, key = self.train_step.batch(state, pixels, rows["labels"], domains, key)
        return batch._replace(offsets=rows.get("offsets")), key

    def can_slice(self) -> bool:
        """Whether gradient accumulation gives the same update."""
        if not self.method.sliceable:
            return False
        changes = []

        def trace(state: RunState, rows: dict[str, Array], key: Array) -> None:
            batch, key = self._batch(state, rows, key)
            batch = self.method.prepare(batch, self.task, key)
            changes.append(self.train_step.changes_state(self.loss(state), state, batch, key))

        self.layout.jit(trace).trace(*self.abstract_arguments)
        return not changes[0]


def _updated_average(average: Params, weights: Params, done: Array, config: TrainConfig) -> Params:
    """The uniform mean since `train.average_from` or, for SWAD, since the last evaluation, after `done` updates."""
    since_start, since_evaluation = jnp.maximum(done - config.average_from, 0), (done - 1) % config.eval_every
    earlier = since_evaluation if config.average == "swad" else since_start
    return {
        name: jnp.where(earlier == 0, weights[name], mean + (weights[name] - mean) / (earlier + 1))
        for name, mean in average.items()
    }
