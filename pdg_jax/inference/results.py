"""`results.json` in words and as a table, for the terminal, the report and the model card."""

from collections.abc import Iterator
from typing import Any

from pdg_jax.scoring.metrics import COUNTS
from pdg_jax.scoring.score_tables import SCORES, Table, label_table, percent, scores_table
from pdg_jax.store.records import Block, Intervals, Results

GROUP_RULES = {
    "mean": "A group's prediction comes from its images' mean probabilities, and its label is the most common one.",
    "worst": "A group's prediction is that of its worst image, and its label is the worst of its images' labels.",
}
BY_GROUP = ", by group"
DECISION = ("sensitivity", "specificity", "ppv", "npv")
MOST_LABEL_TABLES = 4
GRADE_RULES = {"likeliest": "the most probable grade", "expected": "the expected grade, rounded"}


def rules_in_words(results: Results) -> list[str]:
    """Sentences that say how probabilities became predictions."""
    fitted, positive, sentences = results.calibration, results.calibration.positive_classes, []
    if isinstance(fitted.threshold, list):
        sentences.append("Each label has a threshold of its own. The scores are means over the labels.")
    elif fitted.threshold is not None:
        summed = "summed probability" if len(positive) > 1 else "probability"
        predicted = "expected grade" if fitted.grade_rule == "expected" else "most probable class"
        calling = f"{' or '.join(positive)} (data.positive) at a {summed} of {fitted.threshold:.4g} or more"
        if fitted.decision:
            sentences.append(f"The model calls {calling}. Every prediction and score follows that threshold.")
        else:
            sentences.append(
                f"Sensitivity and specificity are for calling {calling}. "
                f"Accuracy uses the {predicted}, not this threshold."
            )
    if fitted.decision == "group":
        sentences.append("The threshold was set on patients or other groups, whose decisions are the main result.")
    if fitted.quality_floors:
        sentences.append(
            "An image that is far darker, flatter or more blurred than the training images cannot be judged. "
            "It gets no negative answer, and the scores count it as positive."
        )
    if rule := fitted.grade_rule:
        sentences.append(
            f"The prediction is {GRADE_RULES[rule]}{', on the side that the threshold gives' * bool(fitted.decision)}."
        )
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


def _scored_sets(results: Results) -> dict[str, tuple[Block, Intervals]]:
    """Groups come first where their decisions are the main result."""
    images = {"source validation": (results.validation, results.validation_intervals)}
    images |= {f"target {name}": (block, results.target_intervals[name]) for name, block in results.targets.items()}
    groups = {f"source validation{BY_GROUP}": (results.validation_by_group, results.validation_intervals_by_group)}
    for name, block in results.targets_by_group.items():
        groups[f"target {name}{BY_GROUP}"] = (block, results.target_intervals_by_group.get(name))
    sets = groups | images if results.calibration.decision == "group" else images | groups
    return {title: (block, intervals or {}) for title, (block, intervals) in sets.items() if block}


def _main_sets(results: Results) -> dict[str, tuple[Block, Intervals]]:
    """Each set once: by group if the decision is for groups, and else by image."""
    sets = _scored_sets(results)
    if results.calibration.decision == "group":
        return {title: each for title, each in sets.items() if title + BY_GROUP not in sets}
    return {title: each for title, each in sets.items() if not title.endswith(BY_GROUP)}


def summary(results: Results) -> str:
    sets, decision = _scored_sets(results), results.calibration.decision
    if decision != "group":
        sets.pop(f"source validation{BY_GROUP}", None)
    sets |= {f"{name}, not new to the model": (block, {}) for name, block in (results.not_new or {}).items()}
    if not sets:
        return f"{results.method} at step {results.selected_step} has no validation or target images to score."
    kappa = ["kappa"] if results.calibration.grade_rule else []
    shown = [
        results.metric,
        "accuracy",
        "balanced_accuracy",
        *kappa,
        "auc",
        "positive_auc",
        "sensitivity",
        "specificity",
    ]
    if decision:
        shown = [*DECISION, *(name for name in shown if name != "accuracy")]
    lines = [f"{results.method} at step {results.selected_step}, in percent with 95% intervals:"]
    for title, (block, intervals) in sets.items():
        lines.append(f"  {title}, {block['n']:,} {'groups' if title.endswith(BY_GROUP) else 'images'}")
        for name in dict.fromkeys(shown):
            if block.get(name) is not None:
                bounds = intervals.get(name)
                interval = f"  ({100 * bounds[0]:.1f} to {100 * bounds[1]:.1f})" if bounds else ""
                lines.append(f"    {name:<18}{100 * block[name]:5.1f}{interval}")
    return "\n".join(lines + [f"  {sentence}" for sentence in (*rules_in_words(results), *results.notes)])


def score_table(results: Results) -> Table:
    caption = "Scores in percent. The 95% intervals take each group as one case, or each image if there are no groups."
    return scores_table(
        caption, _scored_sets(results), dict.fromkeys([*DECISION * bool(results.calibration.decision), *SCORES])
    )


def decision_tables(results: Results) -> Iterator[Table]:
    """The 2 x 2 counts and what follows from them or, with several labels, each label's scores."""
    sets = {title: each for title, each in _main_sets(results).items() if results.calibration.decision}
    if isinstance(results.calibration.threshold, list):
        # Targets first, and not so many that the tables hide the rest.
        for number, title in enumerate(
            sorted(sets, key=lambda title: title.startswith("source"))[:MOST_LABEL_TABLES], 1
        ):
            yield label_table(title, *sets[title], name=f"labels{number}")
    elif sets:
        finding, blocks = " or ".join(results.calibration.positive_classes), [block for block, _ in sets.values()]
        counts = dict(
            zip(
                COUNTS,
                ("with it, and found", "with it, and missed", "without it, and called", "without it, and cleared"),
                strict=True,
            )
        )
        if any(block.get("not_judged") for block in blocks):
            counts["not_judged"] = "among those found or called: cannot be judged"
        rows = [[words, *(f"{block.get(name, 0):,}" for block in blocks)] for name, words in counts.items()]
        ranking = "positive_auc" if "positive_auc" in blocks[0] else "auc"
        rows += scores_table("", sets, [*DECISION, ranking]).rows[1:]
        for name in dict.fromkeys(name for block in blocks for name in block.get("recall_by_class", ())):
            rows.append(
                [f"{name} on the right side", *(percent(block["recall_by_class"].get(name)) for block in blocks)]
            )
        caption = f"The decision on {finding}: counts, and then scores in percent with 95% intervals."
        yield Table("decision", caption, [finding, *sets], rows)
