"""Continued training: the earlier model's head is reused class by class, and its prompts domain by domain."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from pdg_jax.data.manifest import normalise_name, plain_domain
from pdg_jax.errors import listing
from pdg_jax.inference.earlier_model import EarlierModel
from pdg_jax.methods.base import Method
from pdg_jax.methods.prompts.fastprompt import FastPrompt
from pdg_jax.methods.prompts.site import SitePrompt
from pdg_jax.models.arrays import Params
from pdg_jax.scoring.heads import UNTRAINED_BIAS

TOKENS, GATE = "prompts.tokens", "prompts.gate"
FACTORS = ("prompts.shared", "prompts.u", "prompts.v")
FACTORING_ROUNDS = 50

# The parameters that replace randomly initialised ones, and sentences for the log on what is reused and what is not.
Inheritance = tuple[Params, list[str]]


def inherit(
    earlier: EarlierModel, method: Method, classes: Sequence[str], domains: Sequence[str], shapes: Params
) -> Inheritance:
    """`shapes` are those of the new model's arrays."""
    head, head_notes = _head(earlier, classes)
    prompts, prompt_notes = _prompts(earlier, method, domains, shapes)
    params, notes = head | prompts, head_notes + prompt_notes
    others = {name.partition(".")[0] for name in shapes if name not in params} - {"backbone", "head", "prompts"}
    if others:
        notes.append(f"The method's {listing(sorted(others))} start{'s' if len(others) == 1 else ''} from scratch.")
    return {name: each.astype(np.float32) for name, each in params.items()}, notes


def _indices(names: Sequence[str], earlier: Sequence[str], plain: Callable[[str], str]) -> list[int | None]:
    """Each name's index among the earlier ones, if it has one."""
    known = {plain(name): index for index, name in enumerate(earlier)}
    return [known.get(plain(name)) for name in names]


def _matched(array: np.ndarray, indices: Sequence[int | None], axis: int) -> np.ndarray:
    """The entries along `axis` in their new order. A new one is the mean of the earlier ones."""
    return np.stack([array.mean(axis) if index is None else array.take(index, axis) for index in indices], axis)


def _split(names: Sequence[str], indices: Sequence[int | None]) -> tuple[list[str], list[str]]:
    """The names that the earlier model knew, and the new ones."""
    new = [name for name, index in zip(names, indices, strict=True) if index is None]
    return [name for name in names if name not in new], new


def _head(earlier: EarlierModel, classes: Sequence[str]) -> Inheritance:
    head = {name: earlier.params[name] for name in ("head.kernel", "head.bias")}
    # Later steps barely move an untrained class: it has almost no gradient, and only decays.
    untrained = (head["head.bias"] < UNTRAINED_BIAS / 2) & (np.abs(head["head.kernel"]).max(0) < 1e-3)
    before = list(itertools.compress(earlier.predictor.classes, ~untrained))
    indices = _indices(classes, before, normalise_name)
    kept, new = _split(classes, indices)
    if not kept:
        return {}, [f"The head starts from scratch, since it had other classes: {listing(before)}."]
    notes = [f"The head is reused for {listing(kept)}."]
    if new:
        notes.append(f"For {listing(new)}, which it did not know, it starts from the mean of its classes.")
    if dropped := [name for index, name in enumerate(before) if index not in indices]:
        notes.append(f"The new model no longer knows {listing(dropped)}.")
    return {name: _matched(each[..., ~untrained], indices, -1) for name, each in head.items()}, notes


def _prompts(earlier: EarlierModel, method: Method, domains: Sequence[str], shapes: Params) -> Inheritance:
    tokens = earlier.params.get(TOKENS, earlier.params.get(SitePrompt.PARAMETER))
    if not method.has_domain_prompts:
        dropped = ["The prompts are dropped, since this method has none. The head was trained with them."]
        return {}, [] if tokens is None else dropped
    if tokens is None:
        return {}, ["The prompts start from scratch, since the earlier model has none."]
    if GATE in earlier.params and GATE not in shapes:
        return {}, ["The prompts start from scratch, since the earlier ones had a gate, and these have none."]
    # The earlier method may be a user's code, which is not imported, so its stored fields are read instead.
    before, depth = earlier.predictor.method or {}, earlier.predictor.architecture.depth
    was = tokens.shape[1], FastPrompt(entry_block=before.get("entry_block", 0)).prompt_entry(depth)
    generated = "prompts.u" in shapes
    if was != (shapes["prompts.u" if generated else TOKENS].shape[1], method.prompt_entry(depth)):
        cause = f"the earlier ones have {was[0]} token(s) that join after {was[1]} block(s), and these do not"
        return {}, [f"The prompts start from scratch, since {cause}."]

    # A cluster's number says nothing about another run's clusters, and a site's prompt stands for no source.
    named = TOKENS in earlier.params and before.get("domains") != "discovered" and not method.discovery
    indices = _indices(domains, earlier.predictor.domains if named else (), plain_domain)
    kept, new = _split(domains, indices)
    prompts = _matched(tokens, indices, 0)
    params = dict(zip(FACTORS, _factors(prompts), strict=True)) if generated else {TOKENS: prompts}
    if GATE in shapes:
        # Prompts that had no gate had their full effect.
        params[GATE] = earlier.params.get(GATE, np.ones(1))
    notes = [f"The prompts are reused for {listing(kept)}."] if kept else []
    if new:
        notes.append(f"The prompts start from the mean prompt for {listing(new)}.")
    if generated:
        notes.append("The generator is fitted to those prompts.")
    if kept and (adapter := _adapter(earlier, indices, shapes)):
        return params | adapter, [*notes, "The adapter is reused."]
    return params, notes


def _adapter(earlier: EarlierModel, indices: Sequence[int | None], shapes: Params) -> Params:
    """The earlier adapter if all its shapes fit, and otherwise nothing. Its outputs are ordered by domain."""
    params = {name: each for name, each in earlier.params.items() if name.startswith("adapter.")}
    for name in params.keys() & {"adapter.layers.1.kernel", "adapter.layers.1.bias"}:
        leading = params[name].shape[:-1]
        by_domain = params[name].reshape(*leading, len(earlier.predictor.domains), -1)
        params[name] = _matched(by_domain, indices, -2).reshape(*leading, -1)
    wanted = {name: each.shape for name, each in shapes.items() if name.startswith("adapter.")}
    return params if wanted == {name: each.shape for name, each in params.items()} else {}


def _factors(prompts: np.ndarray) -> list[np.ndarray]:
    """shared, u and v for which P[k, l, c] is near shared[l, c] u[k, l] v[k, c], by alternating least squares."""

    def solved(equation: str, others: np.ndarray) -> np.ndarray:
        return np.einsum(equation, prompts, others) / np.maximum(np.einsum(equation, others, others), 1e-200)

    def spread(factor: np.ndarray, axis: int | None = None) -> np.ndarray:
        return np.sqrt(np.square(factor).mean(axis)) + 1e-30

    prompts = prompts.astype(np.float64)
    # For prompts that a generator made, these are the true signs. Wrong ones could leave the fit in a local minimum.
    signs = np.where(prompts * prompts[0] < 0, -1.0, 1.0)
    shared, u = prompts[0], np.linalg.svd(signs, full_matrices=False).U[:, :, 0]
    for _ in range(FACTORING_ROUNDS):
        v = solved("klc,klc->kc", shared * u[:, :, None])
        u = solved("klc,klc->kl", shared * v[:, None])
        shared = solved("klc,klc->lc", u[:, :, None] * v[:, None])
    # The factors get equal scales, as at initialisation, so that one learning rate suits them all.
    shared = shared * spread(u, 0)[:, None] * spread(v, 0)
    size = spread(shared) ** (1 / 3)
    return [shared / size**2, u / spread(u, 0) * size, v / spread(v, 0) * size]
