"""Reading a compiled program's text: its kernels, the bytes that they move, and its collectives."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<result>.+?) (?P<opcode>[a-z][a-z-]*)\((?P<rest>.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


class Instruction(NamedTuple):
    opcode: str
    # The arrays of its result, such as "bf16[96,198,768]".
    arrays: list[str]
    # Written, and read. An operand counts whole even where only a slice of it is touched, so this is an upper bound.
    result_bytes: int
    operand_bytes: int
    # The library routine of a custom call.
    target: str
    # The JAX operation that it came from.
    origin: str


def array_bytes(array: str) -> int:
    kind, _, lengths = array.rstrip("]").partition("[")
    bits = 8 if kind == "pred" else int(kind.lstrip("bcfsu"))
    return bits // 8 * math.prod(int(length) for length in lengths.split(",") if length)


def instructions(text: str) -> Iterator[Instruction]:
    """Every instruction in `text`, which holds whole computations."""
    sizes: dict[str, int] = {}
    for match in filter(None, map(_INSTRUCTION.match, text.splitlines())):
        arrays = [array[0] for array in _ARRAY.finditer(match["result"])]
        sizes[match["name"]] = sum(map(array_bytes, arrays))
        operands = re.findall(r"%([\w.-]+)", match["rest"].partition(")")[0])
        target, origin = (re.search(rf'{key}="([^"]*)"', match["rest"]) for key in ("custom_call_target", "op_name"))
        yield Instruction(
            match["opcode"].removesuffix("-start"),
            arrays,
            sizes[match["name"]],
            sum(sizes.get(operand, 0) for operand in operands),
            target[1] if target else "",
            origin[1] if origin else "",
        )


def fusions(program: str) -> list[Instruction]:
    """The kernels that XLA writes itself, outside any loop. Matrix products and attention are library calls."""
    main = program[program.index("\nENTRY ") :]
    return [each for each in instructions(main) if each.opcode in ("fusion", "copy")]


def collectives(program: str) -> list[Instruction]:
    return [each for each in instructions(program) if each.opcode in COLLECTIVES]
