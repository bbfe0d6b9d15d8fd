"""Errors that the user can fix, and the wording they share."""

import difflib
import re
from collections.abc import Iterable

from pdg_jax.urls import as_urls, bucket_url

# For a stop that has no step to save.
STOPPED = "Stopped. The same command resumes from what was saved."
COPY_IT = "Copy or mount it here, and give that path."


class UserError(Exception):
    """A problem with the user's input or machine. Its message names the cause and the fix; no traceback is needed.

    Example:
        >>> import pdg_jax
        >>> try:
        ...     pdg_jax.load_config("pcas")
        ... except pdg_jax.UserError as error:
        ...     print(error)
        Unknown config 'pcas'. Did you mean pacs?
    """

    def __str__(self) -> str:
        return as_urls(super().__str__())


class BucketError(UserError):
    """A bucket is absent, refuses access or stays down. That says nothing about the files in it."""


class Interrupted(UserError):
    """A signal stopped the run, which was saved first."""

    def __init__(self, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.signal = signal


def listing(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    """Joins the first few items and counts the rest."""
    names = [str(item) for item in items]
    rest = [f"and {len(names) - most} more"] if len(names) > most else []
    return separator.join(names[:most] + rest)


def bullets(items: Iterable[object], most: int = 8) -> str:
    """Like `listing`, with each item on an indented line of its own."""
    return "\n  " + listing(items, most, "\n  ")


def unknown(kind: str, name: str, valid: Iterable[str]) -> UserError:
    """The error for a mistyped name, with the nearest valid ones. A dotted key may be in the wrong section, or none."""

    def likeness(option: str) -> tuple[float, float]:
        given, known = name.lower(), option.lower()
        full = difflib.SequenceMatcher(None, given, known).ratio()
        if kind != "config key":
            return full, full
        given, known = given.rpartition(".")[2], known.rpartition(".")[2]
        return max(difflib.SequenceMatcher(None, given, known).ratio(), 0.7 * (given in known.split("_"))), full

    options = list(dict.fromkeys(valid))
    nearest = sorted(options, key=likeness, reverse=True)[:3]
    if near := [option for option in nearest if likeness(option)[0] >= 0.7]:
        hint = f"Did you mean {' or '.join(near)}?"
    elif kind == "config key":
        hint = f"The nearest are {listing(nearest)}. docs/config.md lists them all."
    else:
        hint = f"Choose from: {listing(options, 24)}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_local(path: str, argument: str) -> None:
    if _has_scheme(path):
        raise UserError(f"{argument} takes a path on this machine, and {path} is a URL. {COPY_IT}")


def require_served(path: str, argument: str) -> None:
    if _has_scheme(path) and not bucket_url(path):
        require(not re.match(r"(?i)\s*(gs|s3):", path), f"{path} does not begin with a bucket's name.")
        accepted = "a path on this machine, gs://BUCKET/... or s3://BUCKET/..."
        raise UserError(f"{argument} takes {accepted}, and {path} is a URL of another kind. {COPY_IT}")


def _has_scheme(path: str) -> bool:
    """`pathlib` turns `gs://bucket` into `gs:/bucket`, so one slash is enough. One letter is a drive."""
    return bool(re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/", path))


def brief(error: Exception) -> str:
    """The start of a library's message, which may run to pages."""
    return str(error).strip().partition("\n")[0][:300]
