"""What the command line prints once a command has returned."""

from typing import Any

import msgspec

from pdg_jax.commands.train import default_workdir
from pdg_jax.files.arguments import readable
from pdg_jax.inference.results import summary
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.run_summary import results_summary
from pdg_jax.reporting.sweep_summary import sweep_summary
from pdg_jax.store.records import Results, as_json
from pdg_jax.store.run import Run

FOLDER_FLAGS = {"train": "workdir", "evaluate": "workdir", "sweep": "workdir", "soup": "out"}


def in_words(command: str, flags: dict[str, Any], outcome: Any) -> str:
    """The sentences with which the folder's page opens. Scores that the command returned come before them."""
    given = flags[FOLDER_FLAGS[command]]
    folder = readable(given, "The folder") if given else default_workdir(flags["config"])
    if command == "sweep":
        told = sweep_summary(Comparison.read(folder))
    else:
        results = msgspec.convert(as_json(outcome), Results)
        told = [summary(results), *results_summary(Run(folder), results)]
    return "\n\n".join(told)
