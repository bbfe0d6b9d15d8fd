"""The training methods, by the names that configs use."""

import functools
import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType

from pdg_jax.errors import UserError, require, unknown
from pdg_jax.methods.base import Method
from pdg_jax.methods.baselines.alignment import CDANN, CORAL, DANN, MMD, MMLD
from pdg_jax.methods.baselines.contrastive import CAD, SelfReg
from pdg_jax.methods.baselines.dominant_features import RSC, SD
from pdg_jax.methods.baselines.invariance import IRM, MLDG, Fishr
from pdg_jax.methods.baselines.risk_spread import EQRM, GroupDRO, VREx
from pdg_jax.methods.erm import ERM, Probe
from pdg_jax.methods.mixing import Mixup
from pdg_jax.methods.prompts.doprompt import DoPrompt
from pdg_jax.methods.prompts.epvt import EPVT
from pdg_jax.methods.prompts.fastprompt import FastPrompt
from pdg_jax.methods.prompts.pldg import PLDG

METHODS: dict[str, type[Method]] = {
    kind.__name__.lower(): kind
    for kind in (
        *(ERM, Probe, DoPrompt, EPVT, PLDG, FastPrompt),
        *(IRM, DANN, CDANN, GroupDRO, CORAL, MMD, Mixup, MLDG, Fishr, SelfReg, CAD, MMLD),
        *(VREx, SD, RSC, EQRM),
    )
}
# DomainBed's defaults, which the PLDG paper used. The classes default to what the DoPrompt paper recommends.
CODE_DEFAULTS = {
    "irm": {"penalty": 100.0},
    "mldg": {"beta": 1.0},
    **{name: {"penalty": 1.0} for name in ("dann", "cdann")},
    **{name: {"gamma": 1.0} for name in ("coral", "mmd")},
}


def method_class(name: str) -> type[Method]:
    """A built-in method by its name, or the user's own as `package.module.Class` or `path/to/file.py:Class`."""
    if name in METHODS:
        return METHODS[name]
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not module:
        raise unknown("method", name, METHODS)
    kind = getattr(_import(module), attribute, None)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UserError(f"{module} has no subclass of pdg_jax.Method named {attribute}.")
    require("__dataclass_fields__" in vars(kind), f"Decorate {attribute} with @dataclasses.dataclass(frozen=True).")
    return kind


def _import(module: str) -> ModuleType:
    if module.endswith(".py"):
        require(Path(module).is_file(), f"The method's file, {module}, does not exist.")
        return _file_module(Path(module).resolve(), Path(module).read_bytes())
    # `python -m` searches the working directory, but the installed command does not.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import the method's module {module}: {error}") from error


@functools.cache
def _file_module(file: Path, source: bytes) -> ModuleType:
    """Cached by its source, so that a notebook which trains again after an edit runs the edited code."""
    name = f"user_method_{file.stem}_{hashlib.sha256(bytes(file) + source).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(source, file, "exec"), vars(module))
    return module
