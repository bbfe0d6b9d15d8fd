"""The scores in `results.json`: for source validation and for each target, by image and by group."""

from typing import Any

from pdg_jax.scoring.calibration import kappa_by_grade_rule
from pdg_jax.scoring.table import PredictionTable


def validation_scores(table: PredictionTable, metric: str, group_rule: str) -> dict[str, Any]:
    if not table:
        return {"validation": None, "validation_domains": {}, "validation_intervals": None}
    blocks, graded = {name: part.block() for name, part in table.by("domain").items()}, table.space.kind == "grades"
    pooled = table.pooled(group_rule) if can_pool(table, group_rule) else None
    return {
        "validation": table.block(),
        "validation_domains": blocks,
        "validation_intervals": table.intervals(),
        "validation_by_group": pooled and _group_block(pooled),
        "validation_intervals_by_group": pooled and pooled.intervals(),
        "validation_kappa_by_grade_rule": kappa_by_grade_rule(table.labels, table.probabilities) if graded else None,
        "worst_validation_domain": _worst(blocks, metric),
    }


def target_scores(table: PredictionTable, metric: str, group_rule: str) -> dict[str, Any]:
    parts = table.by("domain")
    blocks = {name: part.block() for name, part in parts.items()}
    pooled = {name: part.pooled(group_rule) for name, part in parts.items() if can_pool(part, group_rule)}
    return {
        "targets": blocks,
        "target_intervals": {name: part.intervals() for name, part in parts.items()},
        "targets_by_group": {name: _group_block(part) for name, part in pooled.items()},
        "target_intervals_by_group": {name: part.intervals() for name, part in pooled.items()},
        "worst_target": _worst(blocks, metric),
    }


def can_pool(table: PredictionTable, group_rule: str) -> bool:
    return group_rule != "none" and bool((table.rows["group"] != "").any())


def _group_block(groups: PredictionTable) -> dict[str, Any]:
    return groups.scores_block() | {"groups_with_mixed_labels": int(groups.rows["mixed"].sum())}


def _worst(blocks: dict[str, Any], metric: str) -> dict[str, Any] | None:
    defined = {name: block[metric] for name, block in blocks.items() if block[metric] is not None}
    worst = min(defined, key=defined.__getitem__, default=None)
    return None if worst is None else {"domain": worst, metric: defined[worst]}
