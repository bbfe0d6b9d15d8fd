"""Measures speed and scores beside a peer, and prints Markdown tables. docs/results.md has the results.

Run it on an idle machine, in the environment that `make parity` creates:

    .venv-parity/bin/python scripts/benchmark.py steps

`compile` times nothing. It needs no GPU, and runs in the environment that `make gpu-plan` creates.
"""

import argparse
import importlib
import sys
from pathlib import Path

# resnet50 takes the methods without prompts. dinov3 is its ViT-B, which has rotary positions.
SIZES = ("mini", "Ti", "S", "B", "L", "resnet50", "dinov3")


def _numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]


def _words(text: str) -> list[str]:
    return text.split(",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)

    add = parts.add_parser("steps", help="training and inference, beside PyTorch").add_argument
    add("--methods", default="erm,doprompt,pldg,fastprompt")
    add("--modes", default="training,inference")
    add("--peers", default="eager,compiled")
    add("--size", default="B", choices=SIZES)
    add("--image-size", type=int, default=224)
    add("--patch-size", type=int, default=16)
    add("--batch", type=int, default=12)
    add("--precision", default="float32", choices=("float32", "bfloat16"))
    add("--steps", type=int, default=1, help="in each timed round")
    add("--rounds", type=int, default=3)
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a config key, for our side")

    planning = parts.add_parser("compile", help="XLA's plan for the step on H100s, without a GPU")
    if sys.argv[1:2] == ["compile"]:
        importlib.import_module("measure.compile").add_flags(planning, SIZES)

    add = parts.add_parser("loading", help="the input pipeline, beside torchvision's").add_argument
    add("--data", required=True, help="a domain/class/image tree, such as PACS")
    add("--workers", type=int, default=0, help="loader processes on each side; by default, one for each core")
    add("--rounds", type=int, default=5)

    add = parts.add_parser("clustering", help="k-means, beside scikit-learn's").add_argument
    add("--rows", type=int, default=300_000)
    add("--rounds", type=int, default=3)

    add = parts.add_parser("growth", help="time and memory at 10,000 and at 100,000 images").add_argument
    add("--rounds", type=int, default=2)

    add = parts.add_parser("adapting", help="adapt's time and memory, beside predict's").add_argument
    add("run", type=Path, help="a finished run on a folder tree, with a target")
    add("--images", type=_numbers, default=[10_000], metavar="10000,100000")
    add("--side", type=int, default=224, help="of the site's JPEG files, in pixels")
    add("--commands", default="predict,adapt")

    add = parts.add_parser("scores", help="a table of scores on a whole benchmark; it resumes").add_argument
    add(
        "table",
        choices=("pacs", "prompts", "mitoses", "ham10000", "traps", "offsets", "rival", "odir", "folds", "quality"),
    )
    add("--data", required=True, help="the benchmark's folder; `prompts` takes PACS")
    add("--out", type=Path, required=True, help="a folder for the runs")
    add("--minutes", type=float, default=15, help="for each run")
    add("--targets", type=_words, help="the domains to hold out in turn; by default, all")
    add("--steps", type=int, default=600, help="for `prompts`, `traps` and `folds`, in place of the minutes")
    add("--seeds", type=_numbers, default=[0, 1, 2], metavar="0,1,2", help="for `mitoses`")
    add("--share-cache", action="store_true", help="let later runs reuse prepared images and features")
    add("--config", default="mitoses", choices=("mitoses", "ham10000", "pacs"), help="for `rival` or `offsets`")
    add("--variants", type=_words, default="erm,erm+artifacts,erm+clusters", help="for `traps`")
    add("--biases", type=_words, default="0.9,1", help="for `traps`")
    add("--repeats", type=_numbers, default="2,3,10", help="for `traps`")
    add("--image-size", type=int, default=112, help="for `traps` and `offsets`")
    add("--same-backbone", action="store_true", help="also train our recipe on fastai's backbone")
    add("--rival-size", type=int, default=112, help="fastai's image size")
    add("--rival-python", default=sys.executable, help="one that has fastai and timm")

    add = parts.add_parser("scoring", help="scores with intervals for 14 labels, and by three columns").add_argument
    add("--rows", type=_numbers, default=[25_000, 50_000, 100_000], metavar="25000,100000")

    add = parts.add_parser("offset", help="what train.debias adds to a step").add_argument
    add("--rounds", type=int, default=40)

    parts.add_parser("startup", help="--help, and the wait for step 1")

    flags = parser.parse_args()
    getattr(importlib.import_module(f"measure.{flags.part}"), flags.part)(flags)


if __name__ == "__main__":
    main()
