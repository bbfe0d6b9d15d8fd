"""HAM10000's seven diagnoses, split by lesion, with one of its four sources held out. Melanoma is the positive class.

pdg-jax --config ham10000 --config.data.path=$DATA --config.data.target=vidir_modern
"""

from ml_collections import ConfigDict

from pdg_jax import default_config


def get_config(method: str = "erm") -> ConfigDict:
    config = default_config(method, "recommended")
    config.data.update(benchmark="ham10000", target="rosendahl", positive="mel")
    config.model.pretrained = "auto"
    config.data.update(augmentation="gentle", flips="all", balance="square_root")
    # The sources predict the diagnosis by their case mix, and an offset for them did not gain.
    config.train.update(minutes=15, metric="auc", debias="off")
    config.optim.lr = 6e-5
    if "sampling" in config.method:
        config.method.sampling = "pooled"
    return config
