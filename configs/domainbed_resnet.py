"""ResNet-50 with the settings of DomainBed's published runs, on PACS or on another of its data sets.

    pdg-jax --config domainbed_resnet:coral --config.data.path=$DATA --config.data.target=sketch

For another data set, also set data.benchmark; docs/benchmarks.md has the keys. DomainBed's mean over PACS's targets is
85.5% for ERM, after a search over these settings. We have not run it at full size.
"""

from ml_collections import ConfigDict

from pdg_jax import default_config
from pdg_jax.methods import CODE_DEFAULTS


def get_config(method: str = "erm") -> ConfigDict:
    config = default_config(method)
    config.data.update(benchmark="pacs", target="sketch", target_part="in", split="domainbed")
    # These are torchvision's IMAGENET1K_V1 weights.
    config.model.update(pretrained="timm/resnet50.tv_in1k", dropout=0.0)
    # 32 images from each of three source domains.
    config.train.update(steps=5001, batch_size=96, eval_every=300, checkpoint_every=300)
    config.optim.update(name="adam", lr=5e-5, head_lr=5e-5, weight_decay=0.0, head_weight_decay=0.0)
    config.method.update(CODE_DEFAULTS.get(method, {}))
    return config
