"""VLCS with the DoPrompt paper's settings and DomainBed's split.

    pdg-jax --config vlcs:doprompt --config.data.path=$DATA --config.data.target=VOC2007

The paper's means over all targets are 79.2% for ERM and 80.4% for DoPrompt. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config


def get_config(method: str = "doprompt") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="vlcs", target="VOC2007", target_part="in", split="domainbed")
    # DomainBed reads truncated files in part. Here they are skipped, and counted in the results.
    config.data.skip_unreadable = True
    config.train.swad_tolerance = 0.2
    config.model.pretrained = "torchvision:vit_b_16"
    config.train.update(steps=5001, batch_size=96, eval_every=300, checkpoint_every=300)
    config.optim.update(lr=5e-6, head_lr=5e-6)
    return config
