"""Synthetic spots beside artifacts that predict the class in training and mislead at the target. Needs no download.

    pdg-jax --config drawn_traps:pldg --config.data.trap_bias=0.9

`sweep --study trap_sets` draws the curve over six biases. The model and its training are the demo's.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config


def get_config(method: str = "pldg") -> ConfigDict:
    config = default_config(method)
    config.data.update(path="synthetic:traps", target="reversed", trap_bias=0.9, augmentation="gentle")
    config.model.image_size = 32
    config.train.update(steps=600, batch_size=40, log_every=50, eval_every=100, checkpoint_every=200)
    # At a bias of 1 an artifact's domain has one class, and so no AUC of its own.
    config.train.update(metric="auc", pool_validation=True)
    config.optim.update(lr=1e-3, head_lr=1e-3, warmup_steps=30, schedule="cosine", clip_norm=1.0)
    return config
