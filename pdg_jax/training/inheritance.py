"""What a new model takes from an earlier one besides its backbone: the head by class, and the prompts by domain."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdg_jax.config import AUTO
from pdg_jax.data.manifest import normalise_name, plain_domain
from pdg_jax.errors import listing
from pdg_jax.inference.earlier_model import EarlierModel
from pdg_jax.methods.base import Method
from pdg_jax.methods.prompts.base import PromptModel
from pdg_jax.methods.prompts.site import SitePrompt
from pdg_jax.models.arrays import Params
from pdg_jax.scoring.heads import UNTRAINED_BIAS

TOKENS, GATE = "prompts.tokens", "prompts.gate"
FACTORS = ("prompts.shared", "prompts.u", "prompts.v")
FACTORING_ROUNDS = 50


class Inheritance(NamedTuple):
    # These replace drawn parameters.
    params: Params
    # Sentences for the log, on what is taken and what starts afresh.
    account: list[str]


def inherit(
    earlier: EarlierModel, method: Method, classes: Sequence[str], domains: Sequence[str], shapes: Params
) -> Inheritance:
    """`shapes` are those of the new model's arrays."""
    head, prompts = _head(earlier, classes), _prompts(earlier, method, domains, shapes)
    params, account = head.params | prompts.params, [*head.account, *prompts.account]
    others = {name.partition(".")[0] for name in shapes if name not in params} - {"backbone", "head", "prompts"}
    if others:
        account.append(f"The method's {listing(sorted(others))} start{'s' if len(others) == 1 else ''} afresh.")
    return Inheritance({name: each.astype(np.float32) for name, each in params.items()}, account)


def _places(names: Sequence[str], earlier: Sequence[str], plain: Callable[[str], str]) -> list[int | None]:
    """Each name's place among the earlier ones, if it has one."""
    known = {plain(name): place for place, name in enumerate(earlier)}
    return [known.get(plain(name)) for name in names]


def _matched(array: np.ndarray, places: Sequence[int | None], axis: int) -> np.ndarray:
    """The entries along `axis` in their new order. A new one is the mean of the earlier ones."""
    return np.stack([array.mean(axis) if place is None else array.take(place, axis) for place in places], axis)


def _split(names: Sequence[str], places: Sequence[int | None]) -> tuple[list[str], list[str]]:
    """The names that the earlier model knew, and the new ones."""
    new = [name for name, place in zip(names, places, strict=True) if place is None]
    return [name for name in names if name not in new], new


def _head(earlier: EarlierModel, classes: Sequence[str]) -> Inheritance:
    head = {name: earlier.params[name] for name in ("head.kernel", "head.bias")}
    # Later steps barely move an untrained class: it has almost no gradient, and only decays.
    untrained = (head["head.bias"] < UNTRAINED_BIAS / 2) & (np.abs(head["head.kernel"]).max(0) < 1e-3)
    before = list(itertools.compress(earlier.predictor.classes, ~untrained))
    places = _places(classes, before, normalise_name)
    kept, new = _split(classes, places)
    if not kept:
        return Inheritance({}, [f"The head starts afresh, since its classes were others: {listing(before)}."])
    account = [f"The head is taken for {listing(kept)}."]
    if new:
        account.append(f"For {listing(new)}, which it did not know, it starts from the mean of its classes.")
    if dropped := [name for place, name in enumerate(before) if place not in places]:
        account.append(f"The new model no longer knows {listing(dropped)}.")
    return Inheritance({name: _matched(each[..., ~untrained], places, -1) for name, each in head.items()}, account)


def _prompts(earlier: EarlierModel, method: Method, domains: Sequence[str], shapes: Params) -> Inheritance:
    before = earlier.predictor.method or {}
    tokens = earlier.params.get(TOKENS, earlier.params.get(SitePrompt.PARAMETER))
    if not isinstance(method, PromptModel):
        left = ["The prompts are left behind, since this method has none. The head was trained with them."]
        return Inheritance({}, [] if tokens is None else left)
    if tokens is None:
        return Inheritance({}, ["The prompts start afresh, since the earlier model has none."])
    if GATE in earlier.params and GATE not in shapes:
        return Inheritance({}, ["The prompts start afresh, since the earlier ones had a gate, and these have none."])
    depth = earlier.predictor.architecture.depth
    was = tokens.shape[1], _entry_block(before, depth)
    if was != (method.prompt_length, _entry_block(dataclasses.asdict(method), depth)):
        cause = f"the earlier ones have {was[0]} token(s) that join after {was[1]} block(s), and these do not"
        return Inheritance({}, [f"The prompts start afresh, since {cause}."])

    # A cluster's number says nothing about another run's clusters, and a site's prompt stands for no source.
    named = TOKENS in earlier.params and before.get("domains", "given") == method.domains == "given"
    places = _places(domains, earlier.predictor.domains if named else (), plain_domain)
    kept, new = _split(domains, places)
    prompts = _matched(tokens, places, 0)
    params = dict(zip(FACTORS, _factors(prompts), strict=True)) if method.generator else {TOKENS: prompts}
    if GATE in shapes:
        # Prompts that had no gate counted in full.
        params[GATE] = earlier.params.get(GATE, np.ones(1))
    account = [f"The prompts are taken for {listing(kept)}."] if kept else []
    if new:
        account.append(f"The prompts start from the mean prompt for {listing(new)}.")
    if method.generator:
        account.append("The generator is fitted to those prompts.")
    if kept and (adapter := _adapter(earlier, places, shapes)):
        return Inheritance(params | adapter, [*account, "The adapter is taken."])
    return Inheritance(params, account)


def _entry_block(fields: dict[str, Any], depth: int) -> int:
    """After how many blocks the prompts of a method with these fields join."""
    block = fields.get("entry_block", 0)
    return depth // 3 if block == AUTO else block


def _adapter(earlier: EarlierModel, places: Sequence[int | None], shapes: Params) -> Params:
    """Nothing, unless all of it fits. Its last layer's outputs come domain by domain."""
    params = {name: each for name, each in earlier.params.items() if name.startswith("adapter.")}
    for name in params.keys() & {"adapter.layers.1.kernel", "adapter.layers.1.bias"}:
        leading = params[name].shape[:-1]
        by_domain = params[name].reshape(*leading, len(earlier.predictor.domains), -1)
        params[name] = _matched(by_domain, places, -2).reshape(*leading, -1)
    wanted = {name: each.shape for name, each in shapes.items() if name.startswith("adapter.")}
    return params if wanted == {name: each.shape for name, each in params.items()} else {}


def _factors(prompts: np.ndarray) -> list[np.ndarray]:
    """shared, u and v for which P[k, l, c] is near shared[l, c] u[k, l] v[k, c], by alternating least squares."""

    def solved(equation: str, others: np.ndarray) -> np.ndarray:
        return np.einsum(equation, prompts, others) / np.maximum(np.einsum(equation, others, others), 1e-200)

    def spread(factor: np.ndarray, axis: int | None = None) -> np.ndarray:
        return np.sqrt(np.square(factor).mean(axis)) + 1e-30

    prompts = prompts.astype(np.float64)
    # Of prompts that a generator made, these are the true signs, in which the search could otherwise stick.
    signs = np.where(prompts * prompts[0] < 0, -1.0, 1.0)
    shared, u = prompts[0], np.linalg.svd(signs, full_matrices=False).U[:, :, 0]
    for _ in range(FACTORING_ROUNDS):
        v = solved("klc,klc->kc", shared * u[:, :, None])
        u = solved("klc,klc->kl", shared * v[:, None])
        shared = solved("klc,klc->lc", u[:, :, None] * v[:, None])
    # The three get one size, as they have when they are drawn, so that one rate suits them all.
    shared = shared * spread(u, 0)[:, None] * spread(v, 0)
    size = spread(shared) ** (1 / 3)
    return [shared / size**2, u / spread(u, 0) * size, v / spread(v, 0) * size]
