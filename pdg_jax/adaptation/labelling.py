"""Which of a site's images to label next."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from pdg_jax.adaptation.fitting import FEWEST_GROUPS
from pdg_jax.adaptation.site import Site
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.inherited import MARKED
from pdg_jax.errors import as_urls


def table_to_label(site: Site, count: int, renamed: Collection[str]) -> pd.DataFrame | None:
    """Random whole groups with at least `count` blank labels, and then the labelled images, so that none is lost.

    The paths are absolute, so the table may be moved. None if no image is left, or if they lie inside Parquet files.
    The `renamed` classes, whose names are also codes of a label map, are marked so that none is mapped again.
    """
    blank = site.shuffled[~site.images.known[site.shuffled]]
    # If the groups are large, `count` images may be too few groups for cross-validation.
    lacking = max(FEWEST_GROUPS - site.counts()["labelled_groups"], 0) if count else 0
    groups = site.groups[blank]
    chosen = blank[np.isin(groups, [*groups[:count], *pd.unique(groups)[:lacking]])]
    rows = site.rows.iloc[np.concatenate([chosen, site.labelled])]
    if not len(chosen) or (rows["file"].map(embedded.file_on_disk) != rows["file"]).any():
        return None
    labels = rows["label"].replace({name: MARKED.format(name) for name in renamed})
    return pd.DataFrame({"path": rows["file"].map(as_urls), "label": labels, "group": rows["group"]})
