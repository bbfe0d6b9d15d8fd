"""TerraIncognita with DomainBed's split: animals at four camera traps.

    pdg-jax --config terraincognita:doprompt --config.data.path=$DATA --config.data.target=location_46

The DoPrompt paper has no results on it, so the settings are its PACS ones. DomainBed's mean over all targets is 46.1%
for ERM on a ResNet-50. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config


def get_config(method: str = "doprompt") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="terraincognita", target="location_46", target_part="in", split="domainbed")
    config.model.pretrained = "torchvision:vit_b_16"
    config.train.update(steps=5001, batch_size=96, eval_every=300, checkpoint_every=300)
    config.optim.update(lr=5e-6, head_lr=5e-5, head_weight_decay=1e-5)
    return config
