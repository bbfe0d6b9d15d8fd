"""The model card. It takes counts and scores from the run, and no path, image or group's name."""

import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from pdg_jax.inference.results import decision_tables, rules_in_words, score_table
from pdg_jax.runs.run_start import architecture_of
from pdg_jax.scoring.calibration import FAMILIAR_SHARE
from pdg_jax.scoring.score_tables import Table, in_markdown
from pdg_jax.store.records import RunRecord
from pdg_jax.store.run import Run
from pdg_jax.store.stored import Stored


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pdg_jax.deploy", "."), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = in_markdown
    return environment.get_template(name)


def model_card(stored: Stored, has_onnx: bool) -> str:
    """A run's is written from its results. A bundle holds its own."""
    if not isinstance(stored, Run):
        card = stored.folder / "README.md"
        return card.read_text(encoding="utf-8", errors="replace") if card.is_file() else "Its card was missing."
    return _template("card.md.jinja").render(
        stored=stored,
        method=Path(stored.record.method["name"]).name,
        backbone=architecture_of(stored).in_words(),
        start=_start(stored.record),
        unfamiliar_share=f"{1 - FAMILIAR_SHARE:.0%}",
        has_onnx=has_onnx,
        rules=rules_in_words(stored.results),
        decisions=list(decision_tables(stored.results)),
        scores=score_table(stored.results).markdown(),
    )


def site_card(
    verdict: str | None, findings: Sequence[str], assumptions: Sequence[str], tables: Sequence[Table], earlier: str
) -> str:
    """The card of an adapted model. It ends with the `earlier` one, whose headings move down a level."""
    earlier = re.sub(r"^#", "##", earlier.removeprefix("# Model card").strip(), flags=re.MULTILINE)
    return _template("site_card.md.jinja").render(
        verdict=verdict, findings=findings, assumptions=assumptions, tables=tables, earlier=earlier
    )


def _start(record: RunRecord) -> str:
    """Only a publisher's name that we know is given: any other name of that form could be a folder."""
    if record.earlier_model:
        return f"an earlier pdg_jax model with the fingerprint {record.fingerprints.weights}"
    name = record.settings.model.pretrained
    if re.fullmatch(r"(facebook|google|microsoft|openai|laion|timm)/[\w.-]+(@[\w.-]+)?|torchvision:\w+", name):
        return name
    return f"pretrained weights with the fingerprint {record.fingerprints.weights}" if name else "random weights"
