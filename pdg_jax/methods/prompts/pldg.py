"""PLDG (Yan and others, 2024; arXiv 2401.03002): EPVT for images that have no domain labels.

At the start of each epoch in `cluster_epochs`, the run finds the domains (`training.reclustering`):

    1. s(x) = the class token after block `cluster_block`, with no prompt or augmentation. An early block describes
       an image's style more than its class. (`discovery.features`)
    2. If `centre_classes`, each class's mean is subtracted from s, so that the clusters cannot follow the classes.
    3. d(x) = k-means, with k = `clusters`, on the leading principal components of s. (`discovery.clusters`)
    4. The clusters are renumbered to overlap most with the previous ones, so that each prompt keeps its meaning.

At every step, a batch is drawn from all training images, and trains as in epvt.py with d(x) as each image's domain:

    loss = L_prompt(mixed images, P[d(x)]) + adapted_loss * L_adapt(images, Q) + weight_loss * L_w(w, d(x))

If `cluster_epochs` starts after 0, the steps before the first clustering are plain ERM, with no prompt and no mixup
(`training.run_step`).

Prediction is h(f(x, Q)), as in doprompt.py. It needs no clustering: the adapter predicts an image's cluster weights.
"""

from dataclasses import dataclass
from typing import Literal

from pdg_jax.methods.prompts.epvt import EPVT


@dataclass(frozen=True)
class PLDG(EPVT):
    domains: Literal["given", "discovered"] = "discovered"
