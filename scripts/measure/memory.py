"""DoPrompt on ViT-L/16 at batch 256, in bfloat16, with FSDP over 8 simulated devices. Nothing is run."""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import jax

from measure.ours import build_step
from measure.sides import show
from measure.work import Work
from pdg_jax.data.loader import DRAWS
from pdg_jax.models.architecture import Architecture
from pdg_jax.models.kernels import Kernels

BATCH = 256


def memory(flags: argparse.Namespace) -> None:
    # Buffers are assigned before machine code is optimised, so that can be skipped.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    work = Work("doprompt", True, Architecture.named("L", 224), BATCH, "bfloat16", 1, Path())
    overrides = {"runtime.fsdp": 8, "runtime.slice_size": flags.slice_size}
    step, _ = build_step(work, overrides, BATCH, Kernels("bfloat16", remat=flags.remat))
    rows = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in work.rows().items()}
    rows |= {"examples": rows["labels"], "draws": jax.ShapeDtypeStruct((BATCH, DRAWS), "float32")}
    compiled: Any = step.compiled
    used = compiled.lower(step.abstract_state, rows, jax.random.key(0)).compile().memory_analysis()
    leaves = jax.tree.leaves(step.abstract_state)
    share = sum(math.prod(each.sharding.shard_shape(each.shape)) for each in leaves) / sum(each.size for each in leaves)
    total = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes + used.temp_size_in_bytes
    show([{"a device's share of the state": share, "GB on a device": total / 1e9}])
