"""The paths that users give: which are usable, and which existing files a command may replace."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pdg_jax.errors import UserError, require, require_local, require_served
from pdg_jax.urls import as_urls, bucket_url

# The headings of a table of predictions, in their order, each followed by a line end.
PREDICTION_HEADINGS = re.compile(
    r"(path\n|group\n(domain\n)?images\nunreadable_images\n(unfamiliar_images\n)?)prediction\n(p_.*\n)+"
    r"(expected_grade\n)?(positive_probability\n)?(above_threshold(_.*)?\n)*(prediction_set\nset_size\n)?(quality\n)?"
    r"(weight_.*\n)*(distance\nunfamiliar\n)?error\n(explained_class\nmap\nheat_map\n)?"
)


def local_path(given: str | os.PathLike[str], argument: str) -> Path:
    """The path that `argument` names, with `~` expanded. A URL is refused, where `Path` would make a folder of it."""
    require(isinstance(given, str | os.PathLike), f"{argument} takes a path, not {type(given).__name__}.")
    require(os.fspath(given), f"{argument} is blank. Give a path.")
    require_served(os.fspath(given), argument)
    require_local(os.fspath(given), argument)
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises for a name such as ~draft.csv


def check_path(given: str | os.PathLike[str], argument: str) -> str | None:
    """For a path that may also be in a bucket. Returns its URL if it is."""
    url = bucket_url(os.fspath(given)) if isinstance(given, str | os.PathLike) else None
    if not url:
        local_path(given, argument)
    return url


def lies_in(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> bool:
    """Each may be local, a URL or a bucket's copy."""
    return _place(path).is_relative_to(_place(folder))


def _place(given: str | os.PathLike[str]) -> Path:
    return Path(bucket_url(os.fspath(given)) or as_urls(str(Path(given).expanduser().resolve())))


def output_file(
    out: str | os.PathLike[str],
    suffix: str,
    is_ours: Callable[[Path], bool],
    spared: Iterable[Path] = (),
    argument: str = "--out",
) -> Path:
    """The file to write. One that exists must be empty or pass `is_ours`, and must not be one of `spared`."""
    path = local_path(out, argument)
    require(path.suffix.lower() == suffix, f"{argument} takes the name of a {suffix} file, which {out} is not.")
    require(not path.is_dir(), f"{out} is a folder. Give {argument} the name of a file to write.")
    kept = set(map(_place, spared))
    require(_place(path) not in kept, f"{argument} would overwrite {out}, which belongs to the data or the model.")
    if path.exists() and path.stat().st_size and not is_ours(path):
        raise UserError(f"{argument} would overwrite {out}, which this command did not write. Rename or delete it.")
    return path


def json_with(*keys: str) -> Callable[[Path], bool]:
    """Recognises a JSON object by some of its keys."""

    def recognise(path: Path) -> bool:
        try:
            content = json.loads(path.read_bytes())
        except ValueError:
            return False
        return isinstance(content, dict) and set(keys) <= set(content)

    return recognise


def csv_between(first: str, last: str) -> Callable[[Path], bool]:
    """Recognises a table of predictions with these first and last headings. A user's added column disqualifies it."""

    def recognise(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            try:
                rows = csv.reader(file)
                headings = next(rows, [])
                if not PREDICTION_HEADINGS.fullmatch("".join(f"{heading}\n" for heading in headings)):
                    return False
                return (headings[0], headings[-1]) == (first, last) and all(
                    _is_prediction(headings, row) for row in rows
                )
            except (csv.Error, ValueError):
                return False

    return recognise


def _is_prediction(headings: list[str], row: list[str]) -> bool:
    """A column such as `p_value` or `weight_kg` has a heading like ours, but its cells do not sum to 1."""
    multilabel = any(heading.startswith("above_threshold_") for heading in headings)
    for prefix in ("weight_",) if multilabel else ("p_", "weight_"):
        shares = [cell for heading, cell in zip(headings, row, strict=False) if heading.startswith(prefix)]
        if any(shares) and abs(sum(map(float, shares)) - 1) > 0.02:
            return False
    return not any(row[len(headings) :])
