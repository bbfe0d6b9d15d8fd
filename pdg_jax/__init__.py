"""Image classifiers that hold up on domains they never saw.

The names in `__all__` are the public Python interface; every other module is internal. They are imported on first
use, because `--help` and each loader process import this package too.
"""

import importlib
from typing import Any

_COMMANDS = ("audit", "convert", "evaluate", "export", "predict", "report", "soup", "sweep", "train")
_HOMES = {
    **{name: f"commands.{name}" for name in _COMMANDS},
    **dict.fromkeys(("default_config", "load_config"), "runs.config_files"),
    **dict.fromkeys(("Batch", "Method", "Prediction", "forward"), "methods.base"),
    "UserError": "errors",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pdg_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pdg_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
