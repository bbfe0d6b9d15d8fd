"""What spreadsheets, programs and people write in a cell that has no value."""

import re

import pandas as pd

from pdg_jax.data.manifest import normalise_name

# `None` may be a class.
NO_LABEL = re.compile(r"n[/.]?a\.?|nan|null|<na>|-?inf|\?+|-{2,}|#(n/a|div/0|name|null|num|ref|value|spill)[!?]?")
# `NA` may be a site.
NO_DOMAIN = re.compile(rf"(?!na$)({NO_LABEL.pattern})")
NO_ID = re.compile(
    rf"{NO_LABEL.pattern}|[-.]|-1|none|nil|unk(nown)?|missing|tbd|not[ _](available|known|recorded|applicable)"
    r"|anon(ymous|ymi[sz]ed)?( ?patient)?|de-?identified|redacted|removed|no[ _]?id"
)


def are_placeholders(cells: pd.Series, pattern: re.Pattern[str]) -> pd.Series:
    return cells.isin([cell for cell in cells.unique() if pattern.fullmatch(normalise_name(cell))])
