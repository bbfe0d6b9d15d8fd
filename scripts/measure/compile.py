"""What XLA plans for the training step on H100s. Nothing is run, and no GPU is needed."""

import argparse
import collections
import itertools
import time
from pathlib import Path
from typing import Any

from measure import hlo
from measure.ours import build_step, compile_step
from measure.sides import show
from measure.simulated_gpu import planned_h100s
from measure.work import Work, architecture_of
from pdg_jax.methods import METHODS

LISTED = 25


def compile(flags: argparse.Namespace) -> None:
    devices = planned_h100s(max(flags.devices))
    architecture = architecture_of(flags.size, flags.image_size, flags.patch_size, flags.depth)
    trained = [name for name, kind in METHODS.items() if kind.takes_steps]
    overrides = {"data.augmentation": "trivial" if flags.recipe == "recommended" else "domainbed"}
    overrides |= dict(each.split("=", 1) for each in flags.set)
    print("These are XLA's plan for one H100 of each set, not times. Nothing was run.\n", flush=True)
    rows = []
    for method, count, fsdp in itertools.product(
        trained if flags.methods == "all" else flags.methods.split(","), flags.devices, flags.fsdp
    ):
        if count % fsdp:
            continue
        began = time.perf_counter()
        work = Work(method, True, architecture, flags.batch, "bfloat16", 1, Path())
        keys = overrides | {"runtime.fsdp": fsdp}
        step, _ = build_step(work, keys, flags.batch, planned=devices[:count], recipe=flags.recipe)
        compiled = compile_step(step, work)
        seconds = round(time.perf_counter() - began)
        rows.append({"method": method, "H100s": count, "fsdp": fsdp, **_summary(compiled), "compiling, s": seconds})
        if flags.details:
            _show_details(compiled.as_text())
    show(rows)


def _summary(compiled: Any) -> dict[str, Any]:
    program, memory = compiled.as_text(), compiled.memory_analysis()
    fusions = hlo.fusions(program)
    calls = collections.Counter(each.target for each in hlo.instructions(program) if each.target)
    collectives = collections.Counter(each.opcode for each in hlo.collectives(program))
    return {
        "GB of memory": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9,
        "GB that fusions move": sum(each.result_bytes + each.operand_bytes for each in fusions) / 1e9,
        "fusions": len(fusions),
        "cuBLAS calls": sum(count for target, count in calls.items() if "cublas" in target),
        "cuDNN calls": sum(count for target, count in calls.items() if "cudnn" in target),
        "collectives": ", ".join(f"{count} {name}" for name, count in collectives.items()) or "none",
    }


def _show_details(program: str) -> None:
    """The fusions that move most, with like ones together, and where each collective comes from."""
    alike = collections.defaultdict(list)
    for each in hlo.fusions(program):
        alike[" ".join(each.arrays), each.result_bytes + each.operand_bytes].append(each.origin)
    heaviest = sorted(alike.items(), key=lambda item: -item[0][1] * len(item[1]))[:LISTED]
    show(
        [
            {"result": arrays[:90], "times": len(origins), "GB": moved * len(origins) / 1e9, "from": origins[0][-70:]}
            for (arrays, moved), origins in heaviest
        ]
    )
    if collectives := hlo.collectives(program):
        show(
            [
                {
                    "collective": each.opcode,
                    "arrays": " ".join(dict.fromkeys(each.arrays))[:200],
                    "from": each.origin[-70:],
                }
                for each in collectives
            ]
        )
