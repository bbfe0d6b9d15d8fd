"""Image classifiers that hold up on domains they never saw.

The names in `__all__` are the public Python interface; every other module is internal. They are imported on first
use, because `--help` and each loader process import this package too.
"""

import importlib
from typing import TYPE_CHECKING, Any

_COMMANDS = (
    *("adapt", "audit", "convert", "crossval", "evaluate", "explain", "export"),
    *("predict", "rank", "report", "soup", "sweep", "train"),
)
_HOMES = {
    **{name: f"commands.{name}" for name in _COMMANDS},
    **dict.fromkeys(("default_config", "load_config"), "runs.config_files"),
    **dict.fromkeys(("Batch", "Method", "Prediction", "forward"), "methods.base"),
    **dict.fromkeys(("TrainStep", "make_train_step"), "training.step"),
    "Model": "methods.model",
    "TrainedModel": "inference.trained",
    "UserError": "errors",
    "create_model": "training.create",
    "load_model": "inference.loading",
}
__all__ = [
    "Batch",
    "Method",
    "Model",
    "Prediction",
    "TrainStep",
    "TrainedModel",
    "UserError",
    "adapt",
    "audit",
    "convert",
    "create_model",
    "crossval",
    "default_config",
    "evaluate",
    "explain",
    "export",
    "forward",
    "load_config",
    "load_model",
    "make_train_step",
    "predict",
    "rank",
    "report",
    "soup",
    "sweep",
    "train",
]

# Editors and type checkers read the first branch, and Python runs the second.
if TYPE_CHECKING:
    from pdg_jax.commands.adapt import adapt
    from pdg_jax.commands.audit import audit
    from pdg_jax.commands.convert import convert
    from pdg_jax.commands.crossval import crossval
    from pdg_jax.commands.evaluate import evaluate
    from pdg_jax.commands.explain import explain
    from pdg_jax.commands.export import export
    from pdg_jax.commands.predict import predict
    from pdg_jax.commands.rank import rank
    from pdg_jax.commands.report import report
    from pdg_jax.commands.soup import soup
    from pdg_jax.commands.sweep import sweep
    from pdg_jax.commands.train import train
    from pdg_jax.errors import UserError
    from pdg_jax.inference.loading import load_model
    from pdg_jax.inference.trained import TrainedModel
    from pdg_jax.methods.base import Batch, Method, Prediction, forward
    from pdg_jax.methods.model import Model
    from pdg_jax.runs.config_files import default_config, load_config
    from pdg_jax.training.create import create_model
    from pdg_jax.training.step import TrainStep, make_train_step
else:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'pdg_jax' has no attribute {name!r}")
        return getattr(importlib.import_module(f"pdg_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
