"""Camelyon17-WILDS, with its official splits. The settings are the PLDG paper's.

    pdg-jax --config camelyon17:pldg --config.data.path=$DATA

The paper's accuracy is 73.1% for ERM and 84.3% for PLDG. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config
from pdg_jax.methods import CODE_DEFAULTS


def get_config(method: str = "pldg") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="camelyon17", augmentation="medical")
    config.model.pretrained = "torchvision:vit_b_16"
    config.train.update(epochs=60, batch_size=130, patience=22, checkpoint_every=500)
    # The paper scores every image, by its most probable class.
    config.train.decision, config.data.check_quality = "likeliest", False
    config.optim.update(lr=5e-6, head_lr=5e-5, head_weight_decay=1e-4)
    config.method.update(CODE_DEFAULTS.get(method, {}))
    if "prompt_length" in config.method:
        config.method.prompt_length = 10
    return config
