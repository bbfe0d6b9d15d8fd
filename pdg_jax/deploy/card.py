"""The model card. It takes counts and scores from the run, and no path, image or group's name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from pdg_jax.inference.results import rules_in_words, stored_results
from pdg_jax.runs.run_start import architecture_of
from pdg_jax.scoring.calibration import FAMILIAR_SHARE
from pdg_jax.scoring.score_tables import Table, in_markdown, score_table
from pdg_jax.store.run_folder import EARLIER_MODEL, validation_chose
from pdg_jax.store.task import task_of_run


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pdg_jax.deploy", "."), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = in_markdown
    return environment.get_template(name)


def model_card(record: dict[str, Any], results: dict[str, Any], has_onnx: bool) -> str:
    return _template("card.md.jinja").render(
        run=record,
        method=Path(record["method"]["name"]).name,
        backbone=architecture_of(record).in_words(),
        start=_start(record),
        results=results,
        validation_chose=validation_chose(record, results),
        unfamiliar_share=f"{1 - FAMILIAR_SHARE:.0%}",
        has_onnx=has_onnx,
        notes=_notes(record, results),
        named_positive=bool(task_of_run(record)["positive"]),
        rules=rules_in_words(results),
        scores=score_table(results).markdown(),
    )


def _notes(record: dict[str, Any], results: dict[str, Any]) -> list[str]:
    """An older run's own notes may name files and groups, so only their number is given."""
    inherited = record.get(EARLIER_MODEL, {}).get("notes", [])
    own = [note for note in results.get("notes", []) if note not in inherited]
    if own and "leaks_kept" not in results:
        own = [f"The run's results.json has {len(own)} note(s) on its data. Ask for them before you trust its scores."]
    return [*inherited, *own]


def earlier_card(folder: Path, record: dict[str, Any] | None, has_onnx: bool) -> str:
    """That of a run, whose `record` is given, or of a bundle."""
    if record:
        return model_card(record, stored_results(folder, record), has_onnx)
    card = folder / "README.md"
    return card.read_text(encoding="utf-8", errors="replace") if card.is_file() else "Its card was missing."


def site_card(
    verdict: str | None, findings: Sequence[str], assumptions: Sequence[str], tables: Sequence[Table], earlier: str
) -> str:
    """The card of an adapted model. It ends with the `earlier` one, whose headings move down a level."""
    earlier = re.sub(r"^#", "##", earlier.removeprefix("# Model card").strip(), flags=re.MULTILINE)
    tabulated = [table.markdown() for table in tables]
    return _template("site_card.md.jinja").render(
        verdict=verdict, findings=findings, assumptions=assumptions, tables=tabulated, earlier=earlier
    )


def _start(record: dict[str, Any]) -> str:
    """Only a publisher's name that we know is given: any other name of that form could be a folder."""
    if EARLIER_MODEL in record:
        return f"an earlier pdg_jax model with the fingerprint {record['fingerprints']['weights']}"
    name = record["model"]["pretrained"]
    if re.fullmatch(r"(facebook|google|microsoft|openai|laion|timm)/[\w.-]+(@[\w.-]+)?|torchvision:\w+", name):
        return name
    return f"pretrained weights with the fingerprint {record['fingerprints']['weights']}" if name else "random weights"
