"""EPVT (Yan and others, 2023; arXiv 2304.01508): DoPrompt with two changes.

1. The prompts are generated, so that the domains share what they have in common (`models.prompts.PromptGenerator`):

       P[k] = P* * outer(u[k], v[k])

2. L_prompt sees each image x mixed with an image x' of another domain, and still gives it the prompt of its own:

       m = max(b, 1 - b), with b from Beta(mixup_alpha, mixup_alpha)
       logits = h(f(m x + (1 - m) x', P[d]))
       L_prompt = m CE(logits, y) + (1 - m) CE(logits, y')

L_adapt, L_w and prediction see the image unmixed, and are those of doprompt.py.
"""

from dataclasses import dataclass
from typing import Literal

from pdg_jax.methods.prompts.doprompt import DoPrompt


@dataclass(frozen=True)
class EPVT(DoPrompt):
    generator: bool = True
    mixup: bool = True
    average: Literal["logits", "prompts"] = "prompts"
