"""The page that `audit` writes: its findings, suspected copies side by side, counts and sample images."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from pdg_jax.data.checks import by_label, descriptions, roles
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.findings import first_few
from pdg_jax.data.images.decoding import resize
from pdg_jax.discovery.shortcuts import Shortcut
from pdg_jax.reporting.findings import counted
from pdg_jax.reporting.page import THUMBNAIL, Gallery, Item, Section, start_of, write_page
from pdg_jax.reporting.shortcuts import ShortcutPages
from pdg_jax.scoring.sampling import sample
from pdg_jax.scoring.score_tables import Table

GENERATOR = "pdg-jax audit"
# Each domain and class gets up to SAMPLES images, and fewer where that would come to more than MOST_SAMPLES.
SAMPLES, MOST_SAMPLES = 8, 800
# Beyond these numbers the page says how many it leaves out.
MOST_GALLERIES, MOST_COPY_SETS, MOST_IN_SET, MOST_EXAMPLES = 2500, 60, 4, 5


def is_audit_page(path: Path) -> bool:
    return f'<meta name="generator" content="{GENERATOR}">'.encode() in start_of(path)


def write_audit_page(
    path: Path,
    outcome: dict[str, Any],
    verdict: str,
    dataset: Dataset,
    copies: pd.Series,
    shortcuts: Sequence[Shortcut],
    image_size: int,
) -> None:
    """`copies` numbers the rows that have an exact or a near copy by their set."""
    rows = dataset.manifest.rows.assign(role=roles(dataset)["role"]).fillna({"role": "unused"})[dataset.readable]

    def gallery(caption: str, chosen: np.ndarray, columns: tuple[str, ...] = ("domain", "label", "role")) -> Gallery:
        images, paths = [], rows.loc[chosen, "path"].tolist()
        for row, file in zip(chosen, paths, strict=True):
            image = Image.fromarray(resize(dataset.prepared.records.image(row), image_size))
            image.thumbnail((THUMBNAIL, THUMBNAIL))
            details = " · ".join(rows.at[row, name] for name in columns)
            # A Windows path splits at either kind of slash.
            images.append((image, f"{details}\n{PureWindowsPath(file).name}"))
        return Gallery(caption, images, paths)

    cut = f", of which {MOST_COPY_SETS} are shown" if copies.nunique() > MOST_COPY_SETS else ""
    suspected: list[Item] = [
        f"{counted(copies.nunique(), 'set')}{cut}. Those that cross a split, a domain or a class come first; the "
        "others only count one image twice."
        if len(copies)
        else "None. The search finds resized, re-compressed, mirrored and rotated copies, but not crops.",
        *(gallery(*each) for each in _copy_sets(rows, copies, dataset.prepared.digests)),
    ]
    samples: list[Item] = [
        f"Drawn at random, and shown as the model sees them: decoded, preprocessed and resized to {image_size} x "
        f"{image_size} pixels. Training also applies data.augmentation."
    ]
    cells = by_label(rows, dataset.manifest.space).groupby(["domain", "label"]).groups
    pairs = [(domain, label) for domain in dataset.manifest.domains for label in dataset.manifest.classes]
    shown = [pair for pair in pairs if pair in cells][:MOST_GALLERIES]
    count = int(np.clip(MOST_SAMPLES // max(len(shown), 1), 1, SAMPLES))
    for domain, label in shown:
        members = cells[domain, label].to_numpy()
        caption = f"{label}: {counted(len(members), 'image')} in {domain}"
        samples.append(gallery(caption, sample(members, count), ("role",)))
    if len(shown) < len(cells):
        samples.append(f"{len(cells) - len(shown):,} more pairs of a domain and a class are not shown.")
    for trait, sentence in descriptions(dataset.prepared).items():
        samples.append(gallery(sentence, sample(np.array(dataset.prepared.traits[trait]), SAMPLES)))

    sections = [
        Section("Errors and warnings", list(_findings(outcome)) or ["None."]),
        Section("How the data were read", [outcome["reading"], *_counts(outcome)]),
        Section(
            "Shortcuts", list(ShortcutPages(dataset).items(shortcuts)) if outcome["will_train"] else ["Not checked."]
        ),
        Section("Suspected copies", suspected),
        Section("Samples", samples),
    ]
    tone = "error" if not outcome["will_train"] else "warning" if outcome["findings"] else "ready"
    write_page(path, "Data audit", sections, [verdict, *outcome["unchecked"]], generator=GENERATOR, tone=tone)


def _findings(outcome: dict[str, Any]) -> Iterator[Item]:
    for finding in outcome["findings"]:
        yield finding["message"] + (f"\nWhat to do: {finding['advice']}" if finding["advice"] else "")
        examples, more = finding["examples"][:MOST_EXAMPLES], len(finding["examples"]) - MOST_EXAMPLES
        yield [first_few(each, 4) for each in examples] + ([f"and {more} more, which --out lists"] if more > 0 else [])


def _counts(outcome: dict[str, Any]) -> Iterator[Item]:
    for name, caption in (("counts", "Images by class."), ("split", "Images by use.")):
        rows = [[domain, *(f"{count:,}" for count in row.values())] for domain, row in outcome[name].items()]
        yield Table(name, caption, ["domain", *next(iter(outcome[name].values()), ())], rows)


def _copy_sets(rows: pd.DataFrame, copies: pd.Series, digests: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """A caption and a few rows for each set. Those that cross a split, a domain or a label come first."""
    names = {"role": "splits", "domain": "domains", "label": "classes"}
    crossed = rows.loc[copies.index, list(names)].groupby(copies).nunique() > 1
    for number in crossed.sum(axis=1).sort_values(ascending=False, kind="stable").index[:MOST_COPY_SETS]:
        members = rows.loc[copies.index[copies == number]]
        kind = "identical files" if len(set(digests[members.index])) == 1 else "near copies"
        across = " and ".join(words for column, words in names.items() if crossed.at[number, column])
        # One from each side of a crossing is shown before a second from any.
        order = np.argsort(members.duplicated(list(names)).to_numpy(), kind="stable")
        caption = f"{len(members):,} {kind}" + (f", in different {across}" if across else "")
        yield caption, members.index.to_numpy()[order[:MOST_IN_SET]]
