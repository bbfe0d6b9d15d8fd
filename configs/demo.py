"""Shapes drawn in four styles, one of them held out. Needs no data and no download.

    pdg-jax --config demo

On two cores this takes about a minute, and accuracy rises from 25% to above 90%.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config


def get_config(method: str = "doprompt") -> ConfigDict:
    config = default_config(method)
    config.data.path = "synthetic:shapes"
    config.data.target = "poster"
    config.data.augmentation = "gentle"
    config.model.image_size = 32
    config.train.update(steps=600, batch_size=48, log_every=50, eval_every=100, checkpoint_every=200)
    config.optim.update(lr=1e-3, head_lr=1e-3, warmup_steps=30, schedule="cosine", clip_norm=1.0)
    return config
