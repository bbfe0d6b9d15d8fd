"""One data set, written in many layouts and spellings, always gives the same manifest."""

import csv
import json
import random
import unicodedata
from pathlib import Path
from typing import NamedTuple

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pdg_jax.config import DataConfig, parse_section
from pdg_jax.data.manifest import normalise_name
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.sources import read_manifest

SPLITS = {
    "train": ("train", "Train", "TRAINING", "training_set", "train2017", "a. Training Set"),
    "validation": ("val", "valid", "Validation", "dev", "val_images", "crossval"),
    "test": ("test", "Testing", "test_set", "TestData", "holdout"),
}


class Image(NamedTuple):
    """Its file holds its name, and so says which image a row leads to."""

    name: str
    label: str
    domain: str
    split: str
    group: str


def data_set(rng):
    classes = rng.choice([("benign", "m\u00e9lanome", "no finding"), ("0", "2", "10"), ("None", "train", "car")])
    domains = rng.choice([("NA", "Z\u00fcrich"), ("real world", "sketch", "1")])
    cells = [(label, domain, split) for label in classes for domain in domains for split in SPLITS]
    return [
        Image(f"img_{index:03d}", label, domain, split, f"{domain} p{rng.randrange(4):03d}")
        for index, (label, domain, split) in enumerate(cells * 2)
    ]


def respelt(name, rng):
    wide = "".join(chr(ord(each) + 0xFEE0) if each.isascii() and each.isalnum() else each for each in name)
    spellings = [name.upper(), unicodedata.normalize("NFD", name), f" {name} ", name.replace(" ", "\u00a0")]
    return rng.choice([name, name, f"{name}.0" if name.isdigit() else name, wide, f"{name}\u200b", *spellings])


def put(file, image):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(image.name)


def as_tree(root, images, rng):
    order = rng.choice(["split/domain/class/group", "domain/split/class/group", "domain/class/split/group"]).split("/")
    given = rng.random() < 0.3
    if given:
        rng.shuffle(order)
    else:
        order.pop()
        for wrapper in rng.sample(["images", "JPEGImages", "data"], rng.randrange(3)):
            order.insert(rng.randrange(len(order) + 1), wrapper)
        order = ["archive (1)"] * rng.randrange(2) + order
    splits = {split: rng.choice(names) for split, names in SPLITS.items()}
    labels = {(each.domain, each.label): respelt(each.label, rng) for each in images}
    for each in images:
        names = {"split": splits[each.split], "domain": each.domain, "group": each.group}
        names["class"] = labels[each.domain, each.label]
        folder = root.joinpath(*(names.get(level, level) for level in order))
        put(folder / (each.name + rng.choice([".jpg", ".PNG"])), each)
        put(folder / rng.choice(["Thumbs.db", "._1.jpg", ".ipynb_checkpoints/1.jpg", "README.txt"]), each)
    return {"path": root, "levels": "/".join(order) if given else ""}, [] if given else ["group"]


def cells_of(root, images, rng):
    """Writes the files, and returns for each the cell that names it."""
    folder = rng.choice(["", "images", "part {part}", "images/{domain}"])
    form = rng.choice(
        ["{path}", "./{path}", "{id}", "{id}.JPG", "{root}/{path}", "D:/export/{path}", "/mnt/gone/{path}"]
    )
    slash, cells = rng.choice("/\\"), []
    for index, each in enumerate(images):
        path = Path(folder.format(part=index % 3, domain=each.domain), f"{each.name}.jpg")
        put(root / path, each)
        cells.append(form.format(path=path, id=each.name, root=root).replace("/", slash))
    return cells


def columns_of(images, rng):
    """The headings that the config must name are returned too."""
    columns = {role: [respelt(getattr(each, role), rng) for each in images] for role in ("label", "domain", "group")}
    columns["split"] = [rng.choice(SPLITS[each.split]) for each in images]
    keys = {}
    if rng.random() < 0.4:
        codes = {
            label: code for code, label in zip(("-1.0", "", "1.0"), {each.label: 0 for each in images}, strict=True)
        }
        columns["label"] = [codes[each.label] for each in images]
        keys["label_map"] = {code: label for label, code in codes.items()}
    if rng.random() < 0.5:
        columns["Patient ID"], columns["Dx"] = columns.pop("group"), columns.pop("label")
        keys |= {"group_column": "patient id", "label_column": "dx"}
    return columns, keys


def as_table(root, images, rng):
    columns, keys = columns_of(images, rng)
    columns["Path "] = cells_of(root, images, rng)
    columns["notes"] = [rng.choice(["", '5" wide', "two\nlines, here", "a; b|c"]) for _ in images]
    header = rng.sample(sorted(columns), len(columns))
    rows = [header, *zip(*(columns[name] for name in header), strict=True)]
    rows.insert(rng.randrange(len(rows)), [])
    rows = [["Lesions of 2024"]] * rng.randrange(2) + rows
    if rng.random() < 0.25:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(root / "labels.xlsx")
        return keys | {"path": root / "labels.xlsx"}, []
    with (root / "labels.csv").open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting).writerows(rows)
    return keys | {"path": root / "labels.csv"}, []


def as_parquet_of_paths(root, images, rng):
    columns, keys = columns_of(images, rng)
    pq.write_table(pa.table(columns | {"path": cells_of(root, images, rng)}), root / "all.parquet", row_group_size=7)
    return keys | {"path": root / "all.parquet"}, []


def as_shards(root, images, rng):
    form = rng.choice(["data/{split}-0000{part}-of-00002.parquet", "default/{split}/000{part}.parquet"])
    for split in SPLITS:
        for part in range(2):
            own = [each for each in images if each.split == split][part::2]
            names = rng.sample(sorted({each.label for each in images}), 3)
            table = pa.table(
                {
                    "image": [{"bytes": each.name.encode(), "path": rng.choice([None, "1.jpg"])} for each in own],
                    "label": [names.index(each.label) for each in own],
                    "domain": pa.array([each.domain for each in own]).dictionary_encode(),
                    "group": [each.group for each in own],
                }
            )
            features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
            file = root / form.format(split=split, part=part)
            file.parent.mkdir(parents=True, exist_ok=True)
            metadata = {"huggingface": json.dumps({"info": {"features": features}})}
            pq.write_table(table.replace_schema_metadata(metadata), file, row_group_size=rng.randint(1, 5))
    return {"path": root}, []


def as_lists(root, images, rng):
    sources = []
    for index, (domain, split) in enumerate({(each.domain, each.split): 0 for each in images}):
        own = [each for each in images if (each.domain, each.split) == (domain, split)]
        form = rng.choice(["{0} {1}\n", "{0}\t{1}\r\n", "{0},{1}\n", "{1};{0}\n", "{0}   {1}\n\n"])
        for each in own:
            put(root / domain / f"{each.name}.jpg", each)
        text = "".join(form.format(f"{domain}/{each.name}.jpg", each.label) for each in own)
        (root / f"{index}.txt").write_text(text, encoding="utf-8")
        sources.append({"name": domain, "path": f"{index}.txt", "part": split})
    return {"path": root, "sources": sources}, ["group"]


def as_sources(root, images, rng):
    """Each site has a layout of its own."""
    sources = []
    for domain in dict.fromkeys(each.domain for each in images):
        own = [each._replace(domain="here") for each in images if each.domain == domain]
        (root / domain).mkdir()
        keys, _ = rng.choice([as_tree, as_table, as_parquet_of_paths, as_shards])(root / domain, own, rng)
        sources.append(keys | {"name": domain})
    return {"sources": sources}, ["group"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("layout", [as_tree, as_table, as_parquet_of_paths, as_shards, as_lists, as_sources])
def test_every_layout_and_spelling_gives_the_same_manifest(tmp_path, layout, seed):
    rng = random.Random(f"{layout.__name__} {seed}")
    images = data_set(rng)
    keys, unknown = layout(tmp_path, rng.sample(images, len(images)), rng)
    manifest = read_manifest(parse_section(DataConfig, keys))

    rows = manifest.rows.assign(name=[embedded.read_bytes(file).decode() for file in manifest.rows["file"]])
    roles = [role for role in Image._fields if role not in unknown]
    expected = [[normalise_name(getattr(each, role)) for role in roles] for each in images]
    assert rows.sort_values("name")[roles].map(normalise_name).to_numpy().tolist() == expected
    for role in roles:
        assert rows[role].nunique() == len({getattr(each, role) for each in images})
    assert rows["path"].is_unique
    assert {each.kind for each in manifest.findings} <= {"paths_replaced", "classes_above_splits"}

    grades = list(dict.fromkeys(each.label for each in images))
    graded = read_manifest(parse_section(DataConfig, keys | {"classes": ",".join(grades)}))
    assert (graded.classes, graded.space.ordered) == (tuple(grades), True)
    assert graded.rows["label"][rows["name"].argsort()].tolist() == [each.label for each in images]
