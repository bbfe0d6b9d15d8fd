"""What the offset of `train.debias` adds to a step of the recipe, on a ViT-S/14 at 112 pixels."""

import argparse
from pathlib import Path

import numpy as np

from measure.ours import SETTLED, Ours
from measure.sides import Side, alternate, running, show, spread
from measure.work import CLASSES, Work, architecture_of


class Step(Ours):
    def __init__(self, with_offsets: bool) -> None:
        super().__init__(Work("erm", True, architecture_of("S", 112, 14), 12, "float32", 1, Path()), SETTLED)
        if with_offsets:
            self.rows["offsets"] = np.random.default_rng(0).normal(size=(self.work.batch, CLASSES)).astype(np.float32)


def offset(flags: argparse.Namespace) -> None:
    with running() as sides:
        sides |= {name: Side("offset:Step", name == "with") for name in ("without", "with")}
        losses = {name: side.ask("once")[0] for name, side in sides.items()}
        seconds = alternate(sides, "round", flags.rounds)
    show([{"Offsets": name, "Seconds": spread(each), "First loss": losses[name]} for name, each in seconds.items()])
    print(f"The median ratio is {np.median(seconds['with'] / seconds['without']):.3f}.")
