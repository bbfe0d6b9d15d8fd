"""OfficeHome with the DoPrompt paper's settings and DomainBed's split.

    pdg-jax --config officehome:doprompt --config.data.path=$DATA --config.data.target=Clipart

The paper's means over all targets are 74.3% for ERM and 76.0% for DoPrompt. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config


def get_config(method: str = "doprompt") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="officehome", target="Clipart", target_part="in", split="domainbed")
    config.model.pretrained = "torchvision:vit_b_16"
    config.train.update(steps=5001, batch_size=96, eval_every=300, checkpoint_every=300)
    config.optim.update(lr=1e-5, head_lr=1e-3)
    return config
