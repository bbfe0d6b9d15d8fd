"""The melanoma trap sets, in which artifacts mislead. The settings are the PLDG paper's.

    pdg-jax --config trap_sets:pldg --config.data.path=$DATA --config.data.trap_bias=0.9

`sweep --study trap_sets` draws the curve over all biases. In the paper, ERM leads PLDG at biases of 0 and 0.3, and
PLDG leads by 6.1 points of AUC at 1. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config
from pdg_jax.methods import CODE_DEFAULTS


def get_config(method: str = "pldg") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="trap_sets", augmentation="medical")
    config.model.pretrained = "torchvision:vit_b_16"
    config.train.update(
        epochs=100, batch_size=130, metric="auc", pool_validation=True, patience=22, checkpoint_every=500
    )
    # The paper scores every image, by its most probable class.
    config.train.decision, config.data.check_quality = "likeliest", False
    config.optim.update(lr=5e-6, head_lr=5e-5)
    config.method.update(CODE_DEFAULTS.get(method, {}))
    return config
