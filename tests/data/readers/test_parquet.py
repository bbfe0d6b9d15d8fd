import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pdg_jax
from pdg_jax import UserError
from pdg_jax.config import DataConfig
from pdg_jax.data.readers import embedded
from pdg_jax.data.readers.sources import open_source, read_manifest
from pdg_jax.data.splits import scored_parts

IMAGES = [{"bytes": b"first", "path": "a.jpg"}, {"bytes": b"second", "path": "b.jpg"}]


def write(file, columns=None, names=None, **options):
    """`names` are those of each `ClassLabel` column."""
    features = {column: {"names": own, "_type": "ClassLabel"} for column, own in (names or {}).items()}
    table = pa.table({"image": IMAGES, "label": [0, 1]} | (columns or {}))
    file.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), file, **options)
    return file


def read(path, **keys):
    return read_manifest(DataConfig(path=str(path), **keys))


def contents(files):
    return [embedded.read_bytes(file) for file in files]


def test_one_shard_is_all_the_data_whatever_its_name(tmp_path):
    found = read(write(tmp_path / "test-00001-of-00009.parquet", names={"label": ["dog", "cat"]}))
    assert found.rows[["path", "label", "split"]].to_numpy().tolist() == [["a.jpg", "dog", ""], ["b.jpg", "cat", ""]]


@pytest.mark.parametrize("statistics", [True, False])
def test_rows_may_have_a_path_in_place_of_bytes(tmp_path, statistics):
    (tmp_path / "c.jpg").write_bytes(b"third")
    columns = {"image": [*IMAGES, {"bytes": None, "path": "c.jpg"}, None], "label": [0, 1, 0, 1]}
    file = write(tmp_path / "a.parquet", columns, row_group_size=2, write_statistics=statistics)
    rows = read(file).rows
    assert contents(rows["file"]) == [b"first", b"second", b"third", b""]
    listed = [[each.name, each.file] for each in open_source(DataConfig(path=str(file))).files()]
    assert listed == rows[["path", "file"]].to_numpy().tolist()


def test_the_images_are_not_read_until_needed_and_then_a_row_group_at_a_time(tmp_path, monkeypatch):
    file, asked, original = write(tmp_path / "a.parquet", row_group_size=1), [], pq.ParquetFile.read_row_group

    def read_row_group(self, group, columns, **options):
        asked.append((group, *columns))
        return original(self, group, columns, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", read_row_group)
    files = read(file).rows["file"]
    assert {column for _, column in asked} == {"label", "image.path"}
    asked.clear()
    assert (contents(files[1:]), asked) == ([b"second"], [(1, "image")])


def test_what_pandas_writes(tmp_path):
    table = pd.DataFrame({"img": [b"1", b"2", b"3"], "label": [1.0, None, 0.0], "domain": ["a b", "c", "c"]})
    table.assign(group=[7, None, 7]).to_parquet(tmp_path / "set", partition_cols=["domain"])
    rows = read(tmp_path / "set", label_map=("=0",)).rows
    assert rows[["label", "domain", "group"]].to_numpy().tolist() == [
        ["1", "a b", "7"],
        ["0", "c", ""],
        ["0", "c", "7"],
    ]
    assert contents(rows["file"]) == [b"1", b"2", b"3"]


def test_shards_may_be_named_for_domains(tmp_path):
    for name in ("photo/train", "photo/test", "sketch/train"):
        write(tmp_path / f"{name}-00000-of-00001.parquet")
    found = read(tmp_path)
    assert found.rows[["domain", "split"]][::2].to_numpy().tolist() == [
        ["photo", "test"],
        ["photo", "train"],
        ["sketch", "train"],
    ]
    assert [each.kind for each in found.findings] == ["domains_from_shards"]


def test_a_tree_with_a_parquet_file_beside_it_is_still_a_tree(tmp_path):
    write(tmp_path / "features.parquet")
    for name in "xy":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.jpg").touch()
    assert (read(tmp_path).classes, read(tmp_path).findings[0].kind) == (("x", "y"), "files_ignored")


@pytest.mark.parametrize(
    ("name", "names", "left_out"),
    [
        ("metadata", ["1.jpg"], "metadata.parquet"),
        ("train", ["1.jpg"], "train.parquet"),
        ("data/test-00000-of-00001", ["a.jpg", "b.jpg"], "1.jpg"),
        ("default/test/0000", ["a.jpg", "b.jpg"], "1.jpg"),
    ],
)
def test_only_real_shards_take_the_place_of_images_beside_them(tmp_path, caplog, name, names, left_out):
    write(tmp_path / f"{name}.parquet")
    (tmp_path / "1.jpg").touch()
    assert [Path(each.name).name for each in open_source(DataConfig(path=str(tmp_path))).files()] == names
    assert "left out" in caplog.text and left_out in caplog.text


def test_shards_of_several_splits_are_scored_apart(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / f"data/{split}-00000-of-00001.parquet")
    parts = scored_parts(read(tmp_path))
    assert {name: rows.tolist() for name, rows in parts.items()} == {"train": [0, 1], "valid": [2, 3]}


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("test-00000-of-00002", {}, "test has 1 of 2"),
        ("extra-00000-of-00001", {}, r"(?s)these are not.*extra-"),
        ("test-00000-of-00001", {"label": [0, -1]}, r"(?s)blank label.*row 2 of test-"),
        ("test-00000-of-00001", {"label": [0, 5]}, "the number 5"),
        ("test-00000-of-00001", {"domain": ["a", "b"]}, "lacks the column"),
        ("test-00000-of-00001", {}, r"train-\S+ has bare numbers"),
        ("valid-00000-of-00001", {"group": ["a", "b"]}, r"train-\S+ lacks the column"),
        ("test-00000-of-00001", None, "cannot be read as Parquet"),
    ],
)
def test_refusals(tmp_path, name, columns, message):
    write(tmp_path / "train-00000-of-00001.parquet")
    file = write(tmp_path / f"{name}.parquet", columns, {"label": ["x", "y"]})
    if columns is None:
        file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("benchmark", ["pacs", ""])
def test_the_readmes_pacs_is_read_as_hf_download_leaves_it(tmp_path, benchmark):
    shard = "data/train-00000-of-00001.parquet"
    write(tmp_path / shard, {"domain": ["photo", "sketch"]}, {"label": ["dog", "elephant"]})
    (tmp_path / ".cache/huggingface/download/data").mkdir(parents=True)
    for name in ("README.md", ".gitattributes", f".cache/huggingface/download/{shard}.metadata"):
        (tmp_path / name).write_text("text")
    found = read(tmp_path, benchmark=benchmark)
    assert found.rows[["label", "domain"]].to_numpy().tolist() == [["dog", "photo"], ["elephant", "sketch"]]
    assert contents(found.rows["file"]) == [b"first", b"second"] and not found.findings


def test_the_benchmarks_take_their_copies_on_the_hub(tmp_path):
    write(tmp_path / "pacs/data/train-00000-of-00001.parquet", {"domain": ["photo", "sketch"]})
    pacs = read(tmp_path / "pacs", benchmark="pacs")
    assert (pacs.domains, set(pacs.rows["split"])) == (("photo", "sketch"), {""})
    assert "photo has 1 images, not 1,670" in pacs.notes[0] and "order of rows" in pacs.notes[-1]

    centres = {"train": ["train-center1", "train-center3"], "validation": ["train-center1", "validation-center"]}
    for split, names in (centres | {"test": ["test-center"] * 2}).items():
        file = tmp_path / f"camelyon/data/{split}-00000-of-00001.parquet"
        write(file, {"center": [0, 1], "slide": [3, 4]}, {"center": names, "label": ["non-tumor", "tumor"]})
    rows = read(tmp_path / "camelyon", benchmark="camelyon17").rows
    assert rows["label"].tolist() == ["normal", "tumour"] * 3
    assert (rows["domain"] + " " + rows["split"]).str.removeprefix("center_").tolist() == [
        *("2 test", "2 test", "0 train", "4 train", "0 test", "1 validation")
    ]


def test_a_parquet_copy_is_scored_and_predicted_as_its_files_are(clinic, tmp_path):
    run, table, results = clinic
    rows = pd.read_csv(table).query("domain == 'poster'")
    images = [{"bytes": Path(table.parent, path).read_bytes(), "path": path} for path in rows["path"]]
    columns = {"image": images, **{name: rows[name].tolist() for name in ("label", "domain", "group")}}
    write(tmp_path / "set/data/test-00000-of-00001.parquet", columns, row_group_size=16)
    scores = pdg_jax.evaluate(run, tmp_path / "set")["targets"]["poster"]
    assert (scores["n"], scores["auc"]) == (40, pytest.approx(results["targets"]["poster"]["auc"]))
    found, own = (
        pd.read_csv(pdg_jax.predict(run, tmp_path / "set", tmp_path / "p.csv")),
        pd.read_csv(run / "predictions.csv"),
    )
    pd.testing.assert_frame_equal(found[["path", "p_ill"]], own[["path", "p_ill"]], atol=1e-4)
