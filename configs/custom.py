"""Your own images, by the recommended recipe. The backbone, the batch and the steps follow the device and the data.

    pdg-jax --config custom --config.data.path=FOLDER_OR_TABLE --config.data.target=DOMAIN

For dermoscopy and other images with no fixed orientation, add --config.data.augmentation=gentle. See docs/training.md.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config


def get_config(method: str = "erm") -> ConfigDict:
    config = default_config(method, "recommended")
    config.model.pretrained = "auto"
    return config
