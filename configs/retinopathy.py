"""Diabetic retinopathy from four sources. The settings are the PLDG paper's.

    pdg-jax --config retinopathy:pldg --config.data.path=$DATA --config.data.target=APTOS

The paper's mean accuracy is 65.9% for ERM and 67.6% for PLDG. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config
from pdg_jax.methods import CODE_DEFAULTS


def get_config(method: str = "pldg") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="retinopathy", augmentation="medical", target="APTOS", split="stratified")
    config.model.pretrained = "torchvision:vit_b_16"
    config.train.update(epochs=60, batch_size=130, patience=22, checkpoint_every=500)
    # The paper scores every image, by its most probable class.
    config.train.decision, config.data.check_quality = "likeliest", False
    config.optim.update(lr=5e-7, head_lr=5e-6, head_weight_decay=1e-5)
    config.method.update(CODE_DEFAULTS.get(method, {}))
    return config
