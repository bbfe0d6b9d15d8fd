"""The command line's grammar. Building it imports nothing heavy, so that `--help` is quick."""

import argparse
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

from pdg_jax.errors import require, unknown

AddFlag = Callable[..., object]

SET_ANY_KEY = "Set any key with --config.KEY=VALUE, as in --config.data.path=images"
SET_DATA_KEYS = "Say how to read the data with --config.data.KEY=VALUE."


def parse_command_line(arguments: Sequence[str]) -> tuple[str, dict[str, Any], dict[str, str]]:
    """The command, its flags, and the values of its `--config.KEY=VALUE` by key. The default command is `train`."""
    rest, overrides = _split_overrides(arguments or ["--help"])
    if not rest or (rest[0].startswith("-") and rest[0] not in ("-h", "--help", "--version")):
        rest.insert(0, "train")
    if not rest[0].startswith("-") and rest[0] not in COMMANDS:
        raise unknown("command", rest[0], COMMANDS)
    flags = vars(build_parser().parse_args(rest))
    command = flags.pop("command")
    require(takes_overrides(command) or not overrides, f"{command} takes no --config.KEY=VALUE.")
    return command, flags, overrides


def takes_overrides(command: str) -> bool:
    return COMMANDS[command][1] is not None


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "pdg-jax",
        description="Train image classifiers that hold up on domains they never saw.",
        epilog="Each command has its own --help. To try it: pdg-jax --config demo",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pdg-jax {importlib.metadata.version('pdg_jax')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (add_flags, epilog) in COMMANDS.items():
        about = add_flags.__doc__
        add_flags(
            commands.add_parser(name, help=about, description=about, epilog=epilog, allow_abbrev=False).add_argument
        )
    return parser


def _split_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes out each `--config.KEY=VALUE` and `--config.KEY VALUE`. A key alone means True."""
    rest, overrides, pending = [], {}, list(arguments)
    while pending:
        argument = pending.pop(0)
        if not argument.startswith("--config."):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if not equals:
            value = pending.pop(0) if pending and not pending[0].startswith("--") else "True"
        overrides[key] = value
    return rest, overrides


def comma_separated(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _config(add: AddFlag, recipe: bool = True) -> None:
    add("--config", required=True, metavar="FILE[:METHOD]", help="a Python file, or demo, custom, pacs, ...")
    if recipe:
        add("--recipe", choices=("papers", "recommended"), help="train by this recipe, not by the config's own")


def _model_and_images(add: AddFlag, about_data: str = "an image, a folder or a table") -> None:
    add("--workdir", required=True, metavar="RUN", help="a run's folder, or a bundle")
    add("--data", required=True, metavar="PATH", help=about_data)


def _by(add: AddFlag) -> None:
    add("--by", default="", metavar="COLUMN,...", help="give scores by these columns; age:40:60 cuts one at 40 and 60")


def _operating_point(add: AddFlag) -> None:
    add("--sensitivity", type=float, metavar="S", help="decide at the threshold that had it on source validation")
    add("--threshold", type=float, metavar="P", help="decide at this probability")


def _launcher(add: AddFlag) -> None:
    add("--launcher", choices=("serial", "gpus", "slurm"), default="serial", help="in turn, one run a GPU, or an array")
    add("--slurm", action="append", default=[], metavar="KEY=VALUE", help="for submitit, as in slurm_partition=gpu")


def _train(add: AddFlag) -> None:
    """Train, or resume a run, and score it on the held-out domains. This is the default."""
    _config(add)
    add("--workdir", metavar="RUN", help="the run's folder; by default one under runs/")


def _evaluate(add: AddFlag) -> None:
    """Score a run's selected model on its targets, or a run or a bundle on other labelled data."""
    add("--workdir", required=True, metavar="RUN", help="a run's folder, or a bundle")
    add("--data", metavar="PATH", help="other labelled data: a tree or a table")
    add("--out", metavar="FILE.json", help="also write everything here")
    _by(add)
    _operating_point(add)


def _predict(add: AddFlag) -> None:
    """Classify an image, a folder tree or a table of paths."""
    _model_and_images(add)
    add("--out", required=True, metavar="FILE.csv")
    add("--groups", metavar="FILE.csv", help="also write one answer for each patient or other group of a table")
    _operating_point(add)


def _adapt(add: AddFlag) -> None:
    """Check a model at a new site, fit it to that site's labels, and write a new bundle."""
    _model_and_images(add, "a folder or a table; a blank label is an unlabelled image")
    add("--out", required=True, metavar="DIR", help="for bundle/, and the site's report.html, site.json, to_label.csv")
    add("--sensitivity", type=float, metavar="S", help="the share of positives to catch, such as 0.9")
    add("--coverage", type=float, default=0.9, metavar="C", help="of each class by the prediction sets; 0.9 by default")
    add("--to-label", type=int, default=100, metavar="N", help="how many images to draw for labelling; 100 by default")
    add(
        "--tune",
        action=argparse.BooleanOptionalAction,
        help="also try tuning the backbone; by default if that is quick",
    )
    add("--site-prompt", action="store_true", help="also try a prompt for the site, which is slow")
    add("--prevalence", metavar="CLASS=SHARE,...", help="with no labels: each class's share of the site, or 'same'")
    add("--recentre", action="store_true", help="with --prevalence: move the site's mean feature to the source's")


def _explain(add: AddFlag) -> None:
    """Draw a heat map for each image, and a page that shows them."""
    _model_and_images(add)
    add("--out", required=True, metavar="DIR", help="for explain.html, heat_maps.csv and heat_maps/")
    maps = ("auto", "gradcam", "rollout", "occlusion")
    add("--map", dest="kind", choices=maps, default="auto", help="by default the best that the model allows")
    add("--class", dest="for_class", metavar="NAME", help="a class, or 'positive'; by default each image's answer")


def _convert(add: AddFlag) -> None:
    """Convert pretrained weights to a folder that serves as model.pretrained."""
    add("source", metavar="SOURCE", help="a hub name, a folder, a file of weights, or torchvision:vit_b_16")
    add("--out", required=True, metavar="DIR")
    add("--part", metavar="NAME", help="which backbone to take from a checkpoint that holds several, such as teacher")
    no_config = "for a file with no config beside it"
    add("--heads", type=int, help=no_config)
    add("--activation", choices=("gelu", "gelu_tanh", "quick_gelu", "silu"), help=no_config)
    for name in ("--mean", "--std"):
        add(name, type=float, nargs=3, metavar=("R", "G", "B"), help=no_config)
    add("--pooling", choices=("class", "mean", "class_and_mean"), help="the tokens that make an image's features")
    add("--grid", type=int, nargs=2, metavar=("ROWS", "COLUMNS"), help="of patches, if the images were not square")


def _audit(add: AddFlag) -> None:
    """Check the data and splits that a config would train on."""
    _config(add)
    add("--out", metavar="FILE.json", help="also write everything here, and draw the page in FILE.html")


def _rank(add: AddFlag) -> None:
    """Rank backbones by a probe that leaves out each source site in turn."""
    _config(add, recipe=False)
    add("--backbones", required=True, type=comma_separated, metavar="A,B", help="each as model.pretrained takes it")
    add("--out", metavar="FILE.json", help="also write everything here")


def _sweep(add: AddFlag) -> None:
    """Train methods x targets x seeds x settings, one run a folder."""

    def whole_numbers(text: str) -> list[int]:
        return [int(name) for name in comma_separated(text)]

    _config(add)
    add("--workdir", required=True, metavar="DIR")
    add("--methods", type=comma_separated, metavar="A,B", help="by default the config's method")
    add("--targets", metavar="all|A,B", help="each is held out in turn; by default the config's data.target")
    add("--seeds", type=whole_numbers, metavar="0,1,2", help="by default the config's seed")
    add("--grid", action="append", default=[], metavar="KEY=A,B", help="values to try; repeat for more keys")
    add("--random", type=int, default=0, metavar="N", help="try N settings drawn from the grid, not all of it")
    add("--study", metavar="NAME", help="a shipped ablation or sensitivity sweep; see docs/benchmarks.md")
    add("--rule", choices=("validation", "leave_one_out", "oracle"), default="validation", help="for model selection")
    _launcher(add)


def _crossval(add: AddFlag) -> None:
    """Cross-validate by group: predictions out of fold, an ensemble, and likely wrong labels."""
    _config(add)
    add("--workdir", required=True, metavar="DIR", help="it then serves as a --workdir, as the ensemble")
    add("--folds", type=int, default=5, metavar="K", help="5 by default")
    _launcher(add)


def _report(add: AddFlag) -> None:
    """Write report.html for a run, a sweep or a cross-validation; or compare runs and bundles."""
    add("folder", metavar="DIR", help="a run, a sweep or a cross-validation")
    add("others", metavar="OTHER", nargs="*", help="more runs or bundles, to compare on the images that they share")
    add("--out", metavar="DIR", help="the folder for a comparison")
    add("--data", metavar="PATH", help="labelled images to compare on; bundles need it")
    _by(add)
    add("--no-analyses", dest="analyses", action="store_false", help="leave out the heat maps and analyses")


def _export(add: AddFlag) -> None:
    """Write a bundle that can be deployed."""
    add("--workdir", required=True, metavar="RUN", help="a run's folder")
    add("--out", required=True, metavar="DIR")


def _soup(add: AddFlag) -> None:
    """Average the weights of several runs that share one start."""
    add("runs", metavar="RUN", nargs="+")
    add("--out", required=True, metavar="DIR")


# Each command's flags, and what its help says about `--config.KEY=VALUE`, if it takes that.
COMMANDS: dict[str, tuple[Callable[[AddFlag], None], str | None]] = {
    "train": (_train, SET_ANY_KEY),
    "evaluate": (_evaluate, SET_DATA_KEYS),
    "predict": (_predict, SET_DATA_KEYS),
    "adapt": (_adapt, SET_DATA_KEYS),
    "explain": (_explain, SET_DATA_KEYS),
    "convert": (_convert, None),
    "audit": (_audit, SET_ANY_KEY),
    "rank": (_rank, SET_ANY_KEY),
    "sweep": (_sweep, SET_ANY_KEY),
    "crossval": (_crossval, SET_ANY_KEY),
    "report": (_report, SET_DATA_KEYS),
    "export": (_export, None),
    "soup": (_soup, None),
}
