"""The optimiser that a config describes, from Optax's parts."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import optax
from jax import Array

from pdg_jax.config import OptimConfig
from pdg_jax.errors import unknown
from pdg_jax.models.arrays import Params


class Rates(NamedTuple):
    lr: float
    weight_decay: float


def rates_of(config: OptimConfig, names: Iterable[str], group_of: Callable[[str], str], depth: int) -> dict[str, Rates]:
    """The rates of each trainable parameter. One whose learning rate is 0 is omitted, and gets no gradient."""
    groups = {
        "backbone": Rates(config.lr, config.weight_decay),
        "head": Rates(config.head_lr, config.head_weight_decay),
        "prompts": Rates(config.prompt_lr, config.prompt_weight_decay),
        "adapter": Rates(config.adapter_lr, config.adapter_weight_decay),
        "miro": Rates(10 * config.lr, config.weight_decay),
        "frozen": Rates(0.0, 0.0),
    }
    rates = {}
    for name in names:
        group = group_of(name)
        if group not in groups:
            raise unknown("optimiser group", group, groups)
        lr, decay = groups[group]
        if group == "backbone":
            lr *= config.layer_decay ** _layers_above(name, depth)
        if lr > 0:
            rates[name] = Rates(lr, decay)
    return rates


def _layers_above(name: str, depth: int) -> int:
    """0 for the final norm and the pooling, 1 for the last block, and depth + 1 for the embeddings."""
    if block := re.search(r"\.blocks\.(\d+)\.", name):
        return depth - int(block[1])
    return 0 if name.startswith(("backbone.norm.", "backbone.attention_pool.")) else depth + 1


def schedule(config: OptimConfig, steps: int) -> optax.Schedule:
    """The factor on every learning rate: a linear warm-up to 1, and then a constant or a cosine decay to 0."""
    warmup = config.warmup_steps
    cosine = config.schedule == "cosine"
    rest = optax.cosine_decay_schedule(1.0, max(steps - warmup, 1)) if cosine else optax.constant_schedule(1.0)
    if not warmup:
        return rest
    return optax.join_schedules([optax.linear_schedule(1 / warmup, 1.0, warmup - 1), rest], [warmup])


def create_optimizer(config: OptimConfig, rates: dict[str, Rates], steps: int) -> optax.GradientTransformationExtraArgs:
    """As in PyTorch, AdamW's weight decay is decoupled, while Adam and SGD add the decay to the gradient.

    Biases, norms and embeddings decay too.
    """
    labels = {name: str(each) for name, each in rates.items()}

    def by_group(part: Callable[[Rates], optax.GradientTransformation]) -> optax.GradientTransformation:
        return optax.partition({str(each): part(each) for each in dict.fromkeys(rates.values())}, labels)

    clip = ("clip", optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity())
    moments = (
        "moments",
        optax.trace(config.momentum) if config.name == "sgd" else optax.scale_by_adam(config.momentum),
    )
    decay = ("decay", by_group(lambda group: optax.add_decayed_weights(group.weight_decay)))
    rate = ("rate", by_group(lambda group: optax.scale_by_learning_rate(group.lr)))
    middle = (moments, decay) if config.name == "adamw" else (decay, moments)
    chain = optax.named_chain(clip, *middle, rate, ("schedule", optax.scale_by_schedule(schedule(config, steps))))
    return _with_plain_state(chain)


def _with_plain_state(chain: Any) -> optax.GradientTransformationExtraArgs:
    """Keeps only the moments, as a dictionary, so that checkpoints do not depend on how Optax nests its state."""

    def init(params: Params) -> dict[str, Any]:
        return chain.init(params)["moments"]._asdict()

    def update(gradients: Params, moments: dict[str, Any], params: Params, *, step: Array) -> tuple[Params, Any]:
        state = chain.init(params)
        state |= {"moments": state["moments"]._replace(**moments), "schedule": optax.ScaleByScheduleState(step)}
        updates, state = chain.update(gradients, state, params)
        return updates, state["moments"]._asdict()

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
