"""Mixup across domains: the baseline, and the form that EPVT and PLDG use."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pdg_jax.config import at_least
from pdg_jax.methods.base import Batch, Method, Outcome, State, forward
from pdg_jax.models.backbone import Images
from pdg_jax.models.classifier import Classifier, Logits, Task


class Mixture(NamedTuple):
    """Row i is share * image i + (1 - share) * its partner. `labels` and `domains` are the partner's."""

    images: Images
    share: Float[Array, " batch"]
    labels: Int[Array, " batch"]
    domains: Int[Array, " batch"]
    # The batch's, mixed as the images are.
    offsets: Logits | None = None

    def cross_entropy(self, task: Task, logits: Logits, own_labels: Int[Array, " batch"]) -> Float[Array, " batch"]:
        own, other = task.cross_entropy(logits, own_labels), task.cross_entropy(logits, self.labels)
        return self.share * own + (1 - self.share) * other


def draw_ring(domains: int, key: Array) -> Int[Array, " domains"]:
    """Each domain's successor in a random cyclic order of all domains."""
    order = jax.random.permutation(key, domains)
    return jnp.zeros(domains, int).at[order].set(jnp.roll(order, -1))


def draw_partners(domains: Int[Array, " batch"], key: Array) -> Int[Array, " batch"]:
    """For each row, a partner drawn uniformly from the rows of other domains, or itself if there is none."""
    other_domain = domains[:, None] != domains
    scores = jnp.where(other_domain, jax.random.uniform(key, other_domain.shape), -1)
    return jnp.where(other_domain.any(1), scores.argmax(1), jnp.arange(len(domains)))


def draw_share(alpha: float, key: Array) -> Float[Array, ""]:
    """max(m, 1 - m) for m from Beta(alpha, alpha), so that an image stays mostly of the domain whose prompt it gets."""
    share = jax.random.beta(key, alpha, alpha)
    return jnp.maximum(share, 1 - share)


def mix(batch: Batch, partners: Int[Array, " batch"], share: Array) -> Mixture:
    """`share` is one number, or one for each row."""
    share = jnp.broadcast_to(share, partners.shape)
    weight = share[:, None, None, None]
    images = weight * batch.images + (1 - weight) * batch.images[partners]
    offsets = batch.offsets
    if offsets is not None:
        offsets = share[:, None] * offsets + (1 - share[:, None]) * offsets[partners]
    return Mixture(images, share, batch.labels[partners], batch.domains[partners], offsets)


@dataclass(frozen=True)
class Mixup(Method):
    """Each domain is mixed, row by row, with the next in a random ring. Each pair draws its own Beta(alpha, alpha)."""

    min_domains: ClassVar[int] = 2
    sliceable: ClassVar[bool] = True
    alpha: float = at_least(1e-3, 0.2)

    def prepare(self, batch: Batch, task: Task, key: Array) -> Batch:
        ring_key, share_key = jax.random.split(key)
        rows = len(batch.labels) // task.domains
        partners = (draw_ring(task.domains, ring_key)[:, None] * rows + jnp.arange(rows)).ravel()
        shares = jax.random.beta(share_key, self.alpha, self.alpha, (task.domains,))
        mixture = mix(batch, partners, jnp.repeat(shares, rows))
        return batch._replace(images=mixture.images, extras=mixture, offsets=mixture.offsets)

    def loss(self, model: Classifier, state: State, batch: Batch, step: Array, key: Array) -> Outcome:
        _, logits = forward(model, batch)
        return batch.extras.cross_entropy(model.task, logits, batch.labels).mean(), state, {}
