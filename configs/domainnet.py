"""DomainNet with the DoPrompt paper's settings and DomainBed's split.

    pdg-jax --config domainnet:doprompt --config.data.path=$DATA --config.data.target=sketch

The paper's means over all targets are 47.4% for ERM and 48.3% for DoPrompt. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config


def get_config(method: str = "doprompt") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="domainnet", target="sketch", target_part="in", split="domainbed")
    config.model.pretrained = "torchvision:vit_b_16"
    config.train.update(steps=5001, batch_size=160, eval_every=1000, checkpoint_every=1000)
    config.optim.update(lr=5e-5, head_lr=5e-4)
    return config
