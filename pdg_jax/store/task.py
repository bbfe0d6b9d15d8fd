"""The task that travels with a model: the `data` keys that say what its labels mean and how its tables are read."""

from pathlib import Path
from typing import Any

from pdg_jax.store import bundle, run_folder

HEADINGS = ("path_column", "label_column", "domain_column", "group_column", "split_column")
TASK_KEYS = (*HEADINGS, "group_pattern", "group_scope", "label_map", "classes", "positive")
# The key of `bundle.json` that holds them.
TASK = "task"


def task_of_run(record: dict[str, Any]) -> dict[str, Any]:
    """`positive` is blank unless the user named it or the classes' names settle it."""
    task = {key: record["data"][key] for key in TASK_KEYS if key in record["data"]}
    asked, former = record["requested"]["data"], not record["data"]["infer_roles"]
    # "mean" binds other data only if the user chose it. It is also what `auto` gives where no group's labels differ.
    binding = record["data"]["group_rule"] == "worst" or (not former and asked.get("group_rule") != "auto")
    task["group_rule"] = record["data"]["group_rule"] if binding else "auto"
    return task | {"positive": ""} if former and not asked["positive"] else task


def stored_task(model: Path) -> dict[str, Any]:
    """Of a run or a bundle. A key that it did not store is absent."""
    if (model / bundle.DESCRIPTION).exists() or (model / bundle.STABLEHLO).exists():
        return dict(bundle.read_description(model).get(TASK) or {})
    return task_of_run(run_folder.read_record(model))
