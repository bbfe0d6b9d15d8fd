"""The command line: start-up and dispatch."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence

import pdg_jax
from pdg_jax.errors import STOPPED, Interrupted, UserError, require
from pdg_jax.files.allocator import reuse_freed_memory
from pdg_jax.flags import comma_separated, parse_command_line, takes_overrides
from pdg_jax.urls import as_urls


def _dispatch(arguments: Sequence[str]) -> None:
    command, flags, overrides = parse_command_line(arguments)
    _start_logging()
    if command in ("train", "adapt"):
        reuse_freed_memory()
    if command in ("sweep", "crossval"):
        import jax

        # A config or a method's file may start JAX, which would claim the memory that the runs need.
        jax.config.update("jax_platforms", "cpu")
        slurm = (each.partition("=")[::2] for each in flags["slurm"])
        flags["slurm"] = {key: int(value) if value.isdigit() else value for key, value in slurm}
    if command in ("train", "audit", "rank", "crossval"):
        flags["config"] = pdg_jax.load_config(flags["config"], overrides, recipe=flags.pop("recipe", None))
    elif takes_overrides(command):
        flags["overrides"] = overrides
    if command == "sweep":
        grid = [each.partition("=")[::2] for each in flags["grid"]]
        require(len(dict(grid)) == len(grid), "--grid names a key twice. Give its values together: KEY=A,B")
        flags["grid"] = {key: comma_separated(values) for key, values in grid}
    if command == "audit":
        # It asks which devices there are, and must not take a GPU's memory from a run.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if command == "report":
        from pdg_jax.commands.report import page_and_summary

        print(as_urls("\n\n".join(page_and_summary(**flags)[1])))
        return
    outcome = getattr(pdg_jax, command)(**flags)
    if command in ("train", "evaluate", "soup", "sweep", "crossval"):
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
        _dispatch(sys.argv[1:] if arguments is None else arguments)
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
