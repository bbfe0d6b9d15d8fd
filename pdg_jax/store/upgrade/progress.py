"""Checkpoints of earlier releases, in the current form."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np


def progress(stored: dict[str, Any], first_candidate: int) -> dict[str, Any]:
    """Version 1 kept no earlier clusterings, and could select weights from before a moving average began."""
    if "selection" not in stored:  # A soup has no training to resume.
        return stored
    if 0 < stored["selection"]["best_step"] < first_candidate:
        stored = stored | {"selection": {"best_step": 0, "best_score": None, "stale": 0, "valley": None}}
    return {"clusterings": []} | stored


def state_without_digests(stored: dict[str, np.ndarray], names: Iterable[str]) -> dict[str, np.ndarray]:
    """Version 1 kept Flax's other variables among the parameters, and a frozen variable had no average."""
    former = {name: name if name in stored else re.sub(r"^(variables|average)\.", "params.", name) for name in names}
    return {name: stored[each] for name, each in former.items() if each in stored}
