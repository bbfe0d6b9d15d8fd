"""A user's method with a module, a state and a `predict` of its own."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

import pdg_jax


@dataclass(frozen=True)
class Centres(pdg_jax.Method):
    pull: float = 0.1

    def modules(self, task, rngs):
        return {"neck": nnx.BatchNorm(task.width, momentum=0.9, rngs=rngs)}

    def initial_state(self, task):
        return {"centres": jnp.zeros((task.classes, task.width))}

    def loss(self, model, state, batch, step, key):
        features = model.neck(model.backbone(batch.images))
        risk = model.task.cross_entropy(model.head(features), batch.labels).mean()
        gaps = features - state["centres"][batch.labels]
        centres = state["centres"].at[batch.labels].add(jax.lax.stop_gradient(gaps) / len(gaps))
        return risk + self.pull * (gaps**2).mean(), {"centres": centres}, {"risk": risk}

    def predict(self, model, images):
        features = model.neck(model.backbone(images))
        return pdg_jax.Prediction(model.head(features), features)
