"""What a check of the data found. It is a question that stops the command, a fix that was applied, or a fact."""

import enum
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdg_jax.errors import UserError, listing
from pdg_jax.urls import as_urls

log = logging.getLogger(__name__)


class Outcome(enum.StrEnum):
    # Only the user can answer it. The advice names the key to set.
    QUESTION = "question"
    # It was fixed, and the message says how.
    FIXED = "mended"
    # No default could fix it.
    FACT = "fact"


@dataclass(frozen=True)
class Finding:
    kind: str
    count: int
    message: str
    advice: str
    examples: list[Any] = field(default_factory=list)
    outcome: Outcome = Outcome.FACT
    # If it affects a score: a sentence for results.json, the report and the model card. It names no file or group.
    note: str = ""


def counted(
    kind: str, items: Iterable[object], message: str, advice: str, outcome: Outcome = Outcome.FACT, note: str = ""
) -> list[Finding]:
    """One finding about `items`, or none if there are none. Their number goes before `message` and `note`."""
    examples = [[as_urls(str(item))] for item in items]
    message, note = as_urls(f"{len(examples):,} {message}"), note and f"{len(examples):,} {note}"
    return [Finding(kind, len(examples), message, as_urls(advice), examples, outcome, note)] if examples else []


def require_answers(findings: Iterable[Finding]) -> None:
    """Refuses with all the open questions at once, so that one more try is enough."""
    questions = [_question_text(each) for each in findings if each.outcome == Outcome.QUESTION]
    if len(questions) == 1:
        raise UserError(questions[0])
    if questions:
        numbered = "".join(f"\n{number}. {text}" for number, text in enumerate(questions, 1))
        raise UserError(f"Answer these {len(questions)} questions, and run the command again:{numbered}")


def settle(findings: Iterable[Finding]) -> None:
    """Refuses if any is a question. Otherwise logs what was fixed, and the facts."""
    findings = list(findings)
    require_answers(findings)
    for each in findings:
        level = logging.INFO if each.outcome == Outcome.FIXED else logging.WARNING
        log.log(level, "%s", f"{each.message} {each.advice}".strip())


def notes_of(findings: Iterable[Finding]) -> list[str]:
    return list(dict.fromkeys(each.note for each in findings if each.note))


def first_few(items: Sequence[object], most: int, separator: str = ", ") -> str:
    """Like `listing`, but a single item beyond `most` is named instead of counted."""
    return listing(items, most + 1 if len(items) == most + 1 else most, separator)


def _question_text(question: Finding) -> str:
    examples = [first_few(example, 3, " " if question.kind == "unreadable" else ", ") for example in question.examples]
    unnamed = [example for example in examples if example not in question.message + question.advice]
    shown = f"\n     {first_few(unnamed, 8, chr(10) + '     ')}" if unnamed else ""
    return f"{question.message} {question.advice}{shown}"
