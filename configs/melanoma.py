"""Melanoma: ISIC 2019 with artifacts as domains, tested on four outside sets. The settings are the PLDG paper's.

    pdg-jax --config melanoma:pldg --config.data.path=$DATA

The papers' split has some lesions in both training and validation; --config.data.split=stratified has none.
The paper's mean AUC is 78.2 for ERM and 83.7 for PLDG. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config
from pdg_jax.methods import CODE_DEFAULTS


def get_config(method: str = "pldg") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="melanoma", augmentation="medical")
    config.model.pretrained = "torchvision:vit_b_16"
    config.train.update(
        epochs=60, batch_size=130, metric="auc", pool_validation=True, patience=22, checkpoint_every=500
    )
    # The paper scores every image, by its most probable class.
    config.train.decision, config.data.check_quality = "likeliest", False
    config.optim.update(lr=5e-6, head_lr=5e-5)
    config.method.update(CODE_DEFAULTS.get(method, {}))
    return config
