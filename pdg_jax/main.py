"""The command line: flags, start-up and dispatch."""

import argparse
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import pdg_jax
from pdg_jax.errors import STOPPED, Interrupted, UserError, as_urls, require, unknown

COMMANDS = {
    "train": "Train, or resume a run, and score it on the held-out domains. This is the default.",
    "evaluate": "Score a run's selected model on its targets, or on other labelled data.",
    "predict": "Classify an image, a folder tree or a table of paths.",
    "adapt": "Check a model at a new site, fit it to that site's labels, and write a new bundle.",
    "explain": "Draw a heat map for each image, and a page that shows them.",
    "convert": "Convert pretrained weights to a folder that serves as model.pretrained.",
    "audit": "Check the data and splits that a config would train on.",
    "rank": "Rank backbones by a probe that leaves out each source site in turn.",
    "sweep": "Train methods x targets x seeds x settings, one run a folder.",
    "report": "Write report.html for a run or a sweep.",
    "export": "Write a bundle that can be deployed.",
    "soup": "Average the weights of several runs that share one start.",
}
OVERRIDING = {
    **dict.fromkeys(
        ("train", "audit", "rank", "sweep"), "Set any key with --config.KEY=VALUE, as in --config.data.path=images"
    ),
    **dict.fromkeys(
        ("evaluate", "predict", "adapt", "explain"), "Say how to read the data with --config.data.KEY=VALUE."
    ),
}


def _parser(command: str) -> argparse.ArgumentParser:
    listed = "commands, each with its own --help:\n" + "\n".join(
        f"  {name:<10}{text}" for name, text in COMMANDS.items()
    )
    parser = argparse.ArgumentParser(
        "pdg-jax" if command == "train" else f"pdg-jax {command}",
        description=COMMANDS[command],
        epilog=OVERRIDING.get(command, "") + (f"\n\n{listed}" if command == "train" else ""),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    if command in ("train", "audit", "rank", "sweep"):
        add("--config", required=True, metavar="FILE[:METHOD]", help="a Python file, or demo, custom, pacs, ...")
    if command == "rank":
        add("--backbones", required=True, type=_names, metavar="A,B", help="each as model.pretrained takes it")
        add("--out", metavar="FILE.json", help="also write everything here")
    if command in ("train", "audit", "sweep"):
        add("--recipe", choices=("papers", "recommended"), help="train by this recipe, not by the config's own")
    if command == "train":
        add("--workdir", metavar="RUN", help="the run's folder; by default one under runs/")
    if command in ("evaluate", "predict", "adapt", "explain", "export"):
        add(
            "--workdir",
            required=True,
            metavar="RUN",
            help="a run's folder, or a bundle" if command in ("predict", "adapt", "explain") else "a run's folder",
        )
    if command in ("evaluate", "audit"):
        page = ", and draw the page in FILE.html" if command == "audit" else ""
        add("--out", metavar="FILE.json", help="also write everything here" + page)
    if command == "evaluate":
        add("--data", metavar="PATH", help="other labelled data: a tree or a table")
    if command == "predict":
        add("--data", required=True, metavar="PATH", help="an image, a folder or a table")
        add("--out", required=True, metavar="FILE.csv")
        add("--groups", metavar="FILE.csv", help="also write one answer for each patient or other group of a table")
    if command == "adapt":
        _add_adapt_flags(parser)
    if command == "explain":
        add("--data", required=True, metavar="PATH", help="an image, a folder or a table")
        add("--out", required=True, metavar="DIR", help="for explain.html, heat_maps.csv and heat_maps/")
        maps = ("auto", "gradcam", "rollout", "occlusion")
        add("--map", dest="kind", choices=maps, default="auto", help="by default the best that the model allows")
        add("--class", dest="for_class", metavar="NAME", help="the class to explain; by default each image's answer")
    if command in ("convert", "export", "soup"):
        add("--out", required=True, metavar="DIR")
    if command == "convert":
        add(
            "source",
            metavar="SOURCE",
            help="a hub name, a folder, a .safetensors or .pth file, or torchvision:vit_b_16",
        )
        add("--heads", type=int, help="for a file with no config beside it")
        add("--activation", choices=("gelu", "gelu_tanh", "quick_gelu", "silu"), help="likewise")
        add("--pooling", choices=("class", "mean", "class_and_mean"), help="the tokens that make an image's features")
        for name in ("--mean", "--std"):
            add(name, type=float, nargs=3, metavar=("R", "G", "B"), help="likewise")
    if command == "sweep":
        _add_sweep_flags(parser)
    if command == "report":
        add("folder", metavar="DIR", help="a run or a sweep")
        add("--no-analyses", dest="analyses", action="store_false", help="leave out the heat maps and analyses")
    if command == "soup":
        add("runs", metavar="RUN", nargs="+")
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _add_adapt_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="a folder or a table; a blank label is an unlabelled image")
    add("--out", required=True, metavar="DIR", help="the new bundle, with site.json, report.html and to_label.csv")
    add("--sensitivity", type=float, metavar="S", help="the share of positives to catch, such as 0.9")
    add("--coverage", type=float, default=0.9, metavar="C", help="of each class by the prediction sets; 0.9 by default")
    add("--to-label", type=int, default=100, metavar="N", help="how many images to draw for labelling; 100 by default")
    add("--site-prompt", action="store_true", help="also try a prompt for the site, which is slow")
    add("--prevalence", metavar="CLASS=SHARE,...", help="with no labels: each class's share of the site, or 'same'")
    add("--recentre", action="store_true", help="with --prevalence: move the site's mean feature to the source's")


def _add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    def whole_numbers(text: str) -> list[int]:
        return [int(name) for name in _names(text)]

    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR")
    add("--methods", type=_names, metavar="A,B", help="by default the config's method")
    add("--targets", metavar="all|A,B", help="each is held out in turn; by default the config's data.target")
    add("--seeds", type=whole_numbers, metavar="0,1,2", help="by default the config's seed")
    add("--grid", action="append", default=[], metavar="KEY=A,B", help="values to try; repeat for more keys")
    add("--random", type=int, default=0, metavar="N", help="try N settings drawn from the grid, not all of it")
    add("--study", metavar="NAME", help="a shipped ablation or sensitivity sweep; see docs/benchmarks.md")
    add("--rule", choices=("validation", "leave_one_out", "oracle"), default="validation", help="for model selection")
    add("--launcher", choices=("serial", "gpus", "slurm"), default="serial", help="in turn, one run a GPU, or an array")
    add("--slurm", action="append", default=[], metavar="KEY=VALUE", help="for submitit, as in slurm_partition=gpu")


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


def _dispatch(arguments: list[str]) -> None:
    command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "train"
    if command not in COMMANDS:
        raise unknown("command", command, COMMANDS)
    rest, overrides = _split_overrides(arguments)
    flags: dict[str, Any] = vars(_parser(command).parse_args(rest))
    require(command in OVERRIDING or not overrides, f"{command} takes no --config.KEY=VALUE.")
    _start_logging()
    if command in ("train", "audit", "rank"):
        flags["config"] = pdg_jax.load_config(flags["config"], overrides, recipe=flags.pop("recipe", None))
    elif command in OVERRIDING:
        flags["overrides"] = overrides
    if command == "sweep":
        import jax

        # A config or a method's file may start JAX, which would claim the memory that the sweep's runs need.
        jax.config.update("jax_platforms", "cpu")
        grid, slurm = ([each.partition("=")[::2] for each in flags[name]] for name in ("grid", "slurm"))
        require(len(dict(grid)) == len(grid), "--grid names a key twice. Give its values together: KEY=A,B")
        flags["grid"] = {key: _names(values) for key, values in grid}
        flags["slurm"] = {key: int(value) if value.isdigit() else value for key, value in slurm}
    if command == "audit":
        # It asks which devices there are, and must not take a GPU's memory from a run.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if command == "report":
        from pdg_jax.commands.report import page_and_summary

        print(as_urls("\n\n".join(page_and_summary(**flags)[1])))
        return
    outcome = getattr(pdg_jax, command)(**flags)
    if command in ("train", "evaluate", "soup", "sweep"):
        from pdg_jax.commands.printing import in_words

        print(as_urls(in_words(command, flags, outcome)))
    elif command == "adapt":
        print("\n\n".join(outcome["summary"]))
    elif command == "audit":
        from pdg_jax.commands.audit import summary as described

        print(as_urls(described(outcome)))
    elif command == "rank":
        from pdg_jax.commands.rank import show

        show(outcome)


class _Terminal(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + as_urls(record.getMessage()), sys.stderr)


def _start_logging() -> None:
    logger = logging.getLogger("pdg_jax")
    logger.handlers, logger.propagate = [_Terminal()], False
    logger.setLevel(logging.INFO)
    # Orbax, Grain and gcsfs log their workings, and the tracebacks of failures that we go on to explain.
    for name in ("absl", "gcsfs"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def main(arguments: Sequence[str] | None = None) -> int:
    # Importing and tracing make millions of small objects, which Python would search for cycles again and again.
    gc.set_threshold(max(gc.get_threshold()[0], 50_000))
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print(STOPPED, file=sys.stderr)
        return 128 + signal.SIGINT
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
