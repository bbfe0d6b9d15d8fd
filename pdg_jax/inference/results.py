"""`results.json` in words and as a table, for the terminal, the report and the model card."""

from typing import Any

from pdg_jax.scoring.score_tables import Table, scores_table
from pdg_jax.store.records import Block, Intervals, Results

GROUP_RULES = {
    "mean": "A group's prediction comes from its images' mean probabilities, and its label is the most common one.",
    "worst": "A group's prediction is that of its worst image, and its label is the worst of its images' labels.",
}
GRADE_RULES = {"likeliest": "the most probable grade", "expected": "the expected grade, rounded"}


def rules_in_words(results: Results) -> list[str]:
    """Sentences that say how probabilities became predictions."""
    fitted, positive, sentences = results.calibration, results.calibration.positive_classes, []
    if fitted.threshold is not None:
        summed = "summed probability" if len(positive) > 1 else "probability"
        predicted = "expected grade" if fitted.grade_rule == "expected" else "most probable class"
        sentences.append(
            f"Sensitivity and specificity are for calling {' or '.join(positive)} (data.positive) at a {summed} of "
            f"{fitted.threshold:.4g} or more. Accuracy uses the {predicted}, not this threshold."
        )
    if rule := fitted.grade_rule:
        sentences.append(f"The prediction is {GRADE_RULES[rule]}.")
        kappas: dict[str, Any] | None = results.validation_kappa_by_grade_rule
        if kappas and None not in kappas.values():
            sentences[-1] += (
                f" On source validation, kappa was {100 * kappas['expected']:.1f} by the expected grade and "
                f"{100 * kappas['likeliest']:.1f} by the most probable."
            )
    grouped = list(filter(None, [results.validation_by_group, *results.targets_by_group.values()]))
    if grouped and results.group_rule:
        sentences.append(GROUP_RULES[results.group_rule])
        if mixed := sum(block["groups_with_mixed_labels"] for block in grouped):
            sentences[-1] += f" {mixed:,} group(s) have images that differ in label; see data.group_rule."
    return sentences


def _scored_sets(results: Results, validation_by_group: Block | None = None) -> dict[str, tuple[Block, Intervals]]:
    sets = {"source validation": (results.validation, results.validation_intervals)}
    sets |= {f"target {name}": (block, results.target_intervals[name]) for name, block in results.targets.items()}
    sets["source validation, by group"] = (validation_by_group, None)
    for name, block in results.targets_by_group.items():
        sets[f"target {name}, by group"] = (block, results.target_intervals_by_group.get(name))
    return {title: (block, intervals or {}) for title, (block, intervals) in sets.items() if block}


def summary(results: Results) -> str:
    sets = _scored_sets(results)
    sets |= {f"{name}, not new to the model": (block, {}) for name, block in (results.not_new or {}).items()}
    if not sets:
        return f"{results.method} at step {results.selected_step} has no validation or target images to score."
    kappa = ["kappa"] if results.calibration.grade_rule else []
    shown = [results.metric, "accuracy", "balanced_accuracy", *kappa, "auc", "positive_auc"]
    lines = [f"{results.method} at step {results.selected_step}, in percent with 95% intervals:"]
    for title, (block, intervals) in sets.items():
        lines.append(f"  {title}, {block['n']:,} {'groups' if title.endswith(', by group') else 'images'}")
        for name in dict.fromkeys([*shown, "sensitivity", "specificity"]):
            if block.get(name) is not None:
                bounds = intervals.get(name)
                interval = f"  ({100 * bounds[0]:.1f} to {100 * bounds[1]:.1f})" if bounds else ""
                lines.append(f"    {name:<18}{100 * block[name]:5.1f}{interval}")
    return "\n".join(lines + [f"  {sentence}" for sentence in (*rules_in_words(results), *results.notes)])


def score_table(results: Results) -> Table:
    caption = "Scores in percent. The 95% intervals take each group as one case, or each image if there are no groups."
    return scores_table(caption, _scored_sets(results, results.validation_by_group))
