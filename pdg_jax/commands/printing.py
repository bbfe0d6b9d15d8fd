"""What the command line prints once a command has returned."""

from pathlib import Path
from typing import Any

import msgspec

from pdg_jax.commands.train import default_workdir
from pdg_jax.files.arguments import model_folder, readable
from pdg_jax.inference.results import summary
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.run_summary import run_summary
from pdg_jax.reporting.subgroups import subgroups_for_terminal
from pdg_jax.reporting.sweep_summary import sweep_summary
from pdg_jax.store.opening import open_stored
from pdg_jax.store.records import Results, as_json
from pdg_jax.store.run import Run


def in_words(command: str, flags: dict[str, Any], outcome: Any) -> str:
    """The summary with which the folder's page opens, after any scores that the command returned."""
    given = flags["out" if command == "soup" else "workdir"]
    folder = readable(given, "The folder") if given else default_workdir(flags["config"])
    if command == "sweep":
        return "\n\n".join(sweep_summary(Comparison(folder)))
    results, stored = msgspec.convert(as_json(outcome), Results), open_stored(Path(model_folder(folder)))
    subgroups = [subgroups_for_terminal(results.by)] if results.by else []
    return "\n\n".join(
        [summary(results), *subgroups, *(run_summary(stored, results) if isinstance(stored, Run) else [])]
    )
