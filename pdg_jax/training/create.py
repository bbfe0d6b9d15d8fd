"""`create_model`: a method's Flax module on any backbone."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pdg_jax.config import ModelConfig, RuntimeConfig, parse_section
from pdg_jax.devices.hardware import choose_kernels, choose_layout
from pdg_jax.errors import UserError, listing, require
from pdg_jax.inference.earlier_model import EarlierModel, load_start
from pdg_jax.methods import EQRM, MLDG, MMLD, Fishr
from pdg_jax.methods.base import Method
from pdg_jax.methods.model import Model, build_backbone, keys_of
from pdg_jax.models.arrays import Binder
from pdg_jax.models.backbone import Backbone, TokenBackbone
from pdg_jax.models.classifier import Task
from pdg_jax.runs.experiment import parse_method
from pdg_jax.training.inheritance import inherit

log = logging.getLogger(__name__)


def create_model(
    method: str | Method,
    backbone: str | os.PathLike[str] | nnx.Module,
    *,
    classes: int | Sequence[str],
    domains: int = 1,
    image_size: int = 224,
    hyperparameters: Mapping[str, Any] | None = None,
    dropout: float = 0.1,
    seed: int = 0,
    precision: str = "auto",
    steps: int | None = None,
    steps_per_epoch: int | None = None,
    lr: float | None = None,
) -> Model:
    """A new model, with the weights that `train` would start from.

    Args:
        method: A name such as "doprompt", or an instance of your own `Method`.
        backbone: What `model.pretrained` takes: a hub name, a folder, a file, or "" for a small ViT from scratch.
            A run or a bundle also gives its prompts, and its head for the classes that it knows.
            Or a Flax NNX module of your own, with `width`, `standardise(pixels)`, and a call from standardised images
            to features. The methods with prompts also need `depth`, `embed`, `advance` and `encode`.
        classes: The classes' names, in the order of your labels, or their number. A number that equals a run's or a
            bundle's stands for its classes, in its order.
        domains: The number of source domains. For `pldg`, the number of clusters.
        image_size: The side of the images, for a backbone that is given by name.
        hyperparameters: The `method.*` keys, without that prefix, for a method that is given by name.
        dropout: The rate of the dropout before the head, in training.
        seed: Draws the head, the method's modules, and a backbone from scratch.
        precision: As `runtime.precision`. Second derivatives on a GPU need "float32".
        steps: The length of your run, which `eqrm`, `fishr` and `mmld` need.
        steps_per_epoch: Which `mmld` needs.
        lr: The backbone's rate in your optimiser, which `mldg` needs for its inner step and `eqrm` for its switch.

    Returns:
        A `Model`, to train with `make_train_step`.

    Example:
        >>> import pdg_jax
        >>> model = pdg_jax.create_model(
        ...     "doprompt", "", classes=7, domains=3, image_size=16, hyperparameters={"prompt_length": 2}
        ... )
        >>> model.prompts().shape
        (3, 2, 64)
    """
    if isinstance(method, str):
        method = parse_method({**(hyperparameters or {}), "name": method})
    else:
        require(isinstance(method, Method), "method takes a name, or an instance of a subclass of pdg_jax.Method.")
        require(not hyperparameters, "hyperparameters are for a method's name. Give an instance its own fields.")
    names = tuple(classes) if isinstance(classes, list | tuple) and all(type(each) is str for each in classes) else ()
    count = len(names) if names else classes
    if type(count) is not int or count < 2:
        raise UserError(f"classes is the number of classes, 2 or more, or their names; not {classes!r}.")
    require(
        type(domains) is int and domains >= method.min_domains,
        f"domains is the number of source domains, {method.min_domains} or more for this method; not {domains!r}.",
    )
    facts = {"steps": steps, "steps_per_epoch": steps_per_epoch, "lr": lr}
    needs = ((Fishr, "steps"), (MMLD, "steps"), (MMLD, "steps_per_epoch"), (MLDG, "lr"), (EQRM, "steps"), (EQRM, "lr"))
    for kind, name in needs:
        require(facts[name] or not isinstance(method, kind), f"{kind.__name__} needs create_model's argument {name}.")
    config = parse_section(ModelConfig, {"image_size": image_size, "dropout": dropout})

    key = keys_of(seed)[0]
    module: Any = backbone
    earlier = None
    if not isinstance(backbone, nnx.Module):
        weights, _, earlier = load_start(dataclasses.replace(config, pretrained=os.fspath(backbone)))
        runtime = parse_section(RuntimeConfig, {"precision": precision})
        kernels = choose_kernels(runtime, choose_layout(runtime), weights.architecture)
        module = build_backbone(weights.architecture, kernels, jax.tree.map(jnp.asarray, weights.params), key)
    require(isinstance(module, Backbone), "A backbone needs `width`, `standardise(pixels)` and `__call__(images)`.")
    require(
        isinstance(module, TokenBackbone) or not method.has_domain_prompts,
        f"{type(method).__name__} adds prompts to a ViT's tokens, and a {type(module).__name__} has none. Choose a "
        "ViT, or a backbone with tokens: one that has `depth`, `embed`, `advance` and `encode`.",
    )
    given: dict[str, Any] = {name: value for name, value in facts.items() if value is not None}
    model = Model(module, method, Task(count, domains, module.width, **given), config.dropout, key)
    return _continued(model, earlier, names, key) if earlier else model


def _continued(model: Model, earlier: EarlierModel, classes: tuple[str, ...], key: jax.Array) -> Model:
    """For continued training. Without names, an equal number of classes or domains means the earlier ones."""

    def names(before: tuple[str, ...], count: int, kind: str) -> tuple[str, ...]:
        return before if len(before) == count else tuple(f"new {kind} {index}" for index in range(count))

    if not classes and model.task.classes == len(earlier.predictor.classes):
        log.warning(
            "The model has the stored head, whose outputs are %s, in that order. If your labels mean anything else, "
            "give their names: classes=[...].",
            listing(earlier.predictor.classes),
        )
    classes = classes or names(earlier.predictor.classes, model.task.classes, "class")
    domains = names(earlier.predictor.domains, model.task.domains, "domain")
    bind = Binder(model)
    params, notes = inherit(earlier, model.method, classes, domains, bind.shapes)
    log.info("The backbone is reused. %s", " ".join(notes))
    return bind(bind.shapes | jax.tree.map(jnp.asarray, params), key)
