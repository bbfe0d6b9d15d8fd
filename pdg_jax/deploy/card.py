"""The model card. It takes counts and scores from the run, and no path, image or group's name."""

import re
from pathlib import Path
from typing import Any

import jinja2

from pdg_jax.evaluation.calibration import FAMILIAR_SHARE
from pdg_jax.evaluation.results import rules_in_words
from pdg_jax.evaluation.score_tables import in_markdown, score_table
from pdg_jax.runs.run_folder import EARLIER_MODEL, validation_chose


def model_card(record: dict[str, Any], results: dict[str, Any], has_onnx: bool) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pdg_jax.deploy", "."), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = in_markdown
    return environment.get_template("card.md.jinja").render(
        run=record,
        method=Path(record["method"]["name"]).name,
        start=_start(record),
        results=results,
        validation_chose=validation_chose(record, results),
        unfamiliar_share=f"{1 - FAMILIAR_SHARE:.0%}",
        has_onnx=has_onnx,
        rules=rules_in_words(results),
        scores=score_table(results).markdown(),
    )


def _start(record: dict[str, Any]) -> str:
    """Only a publisher's name that we know is given: any other name of that form could be a folder."""
    if EARLIER_MODEL in record:
        return f"an earlier pdg_jax model with the fingerprint {record['fingerprints']['weights']}"
    name = record["model"]["pretrained"]
    if re.fullmatch(r"(facebook|google|openai|laion|timm)/[\w.-]+|torchvision:\w+", name):
        return name
    return f"pretrained weights with the fingerprint {record['fingerprints']['weights']}" if name else "random weights"
