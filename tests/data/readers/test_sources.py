import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pdg_jax
from pdg_jax import UserError
from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Collection
from pdg_jax.data.manifest import Manifest, ReaderLog
from pdg_jax.data.readers.sources import open_source, read_manifest
from pdg_jax.data.splits import named_domains, split_rows
from pdg_jax.labels import LabelSpace
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store.seen import Seen
from pdg_jax.sweeps import launch
from tests.support import picture, tiny_keys

CONFIG = """
from pdg_jax import default_config

def get_config(method="probe"):
    config = default_config(method)
    config.data.classes = "well,ill"
    config.data.sources = [
        dict(name="north", path="north", label_map={"No_DR": "well", "Severe": "ill"}),
        dict(name="south", path="south/t.csv", path_column="id", label_column="grade", group_column="patient",
             label_map="0=well,4=ill,9="),
    ]
    return config
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    for index in range(20):
        picture(tmp_path / f"data/north/{('No_DR', 'Severe')[index % 2]}/{index}.png", index)
        picture(tmp_path / f"data/south/scans/{index}.png", 20 + index)
    lines = [f"{index};{(0, 4)[index % 2]};{index}\n" for index in range(20)]
    (tmp_path / "data/south/t.csv").write_text("".join(["id;grade;patient\n", *lines, "lost;9;\n"]))
    (tmp_path / "mine.py").write_text(CONFIG)
    monkeypatch.chdir(tmp_path / "data")
    return tmp_path / "mine.py"


def data_of(config, keys=None):
    return Experiment.parse(pdg_jax.load_config(config, keys)).settings.data


def test_each_source_is_a_domain_with_its_own_labels_and_groups(config):
    manifest = read_manifest(data_of(config))
    assert (manifest.domains, manifest.classes) == (("north", "south"), ("well", "ill"))
    assert manifest.rows.groupby(["domain", "label"]).size().tolist() == [10] * 4
    assert manifest.rows.iloc[21][["path", "label", "group"]].tolist() == ["south/1", "ill", "south/1"]
    assert "south: The class is the column 'grade'." in manifest.reading
    assert [each.message[:17] for each in manifest.findings] == ["south: 1 image(s)"]
    shared = data_of(config, {"data.label_map": "well=0,ill=1", "data.classes": ""})
    assert read_manifest(shared).rows["label"][:21:10].tolist() == ["0", "1", "0"]


def test_a_source_that_supplies_no_split_still_validates(config):
    shutil.copytree("north", "west/a")
    shutil.copytree("north", "west/b")
    sources = [{"name": "north", "path": "north", "part": "validation"}, {"name": "west", "path": "west"}]
    data = data_of(config, {"data.sources": json.dumps(sources), "data.classes": ""})
    manifest = read_manifest(data)
    parts = split_rows(manifest, data, 0, np.arange(60).astype("S16"), np.ones(60, bool))
    assert {name: len(rows) for name, rows in parts.validation.items()} == {"north": 20, "west/a": 4, "west/b": 4}
    assert named_domains("West", manifest, "data.target") == ["west/a", "west/b"]


@pytest.mark.parametrize(
    ("name", "later", "domain"),
    [
        ("south", "path,label\nscans/2.png,x\n", "south/all"),
        ("South", "path,label,domain\nscans/2.png,x,C\n", "South/C"),
        ("south/C", "path,label\nscans/2.png,x\n", "south/C"),
    ],
)
def test_a_sources_name_holds_out_all_its_entries(config, name, later, domain):
    Path("south/a.csv").write_text("path,label,domain\nscans/0.png,x,A\nscans/1.png,x,B\n")
    Path("south/b.csv").write_text(later)
    sources = [{"name": "south", "path": "south/a.csv"}, {"name": name, "path": "south/b.csv"}]
    manifest = read_manifest(data_of(config, {"data.sources": sources, "data.classes": ""}))
    assert set(named_domains("south", manifest, "data.target")) == {"south/A", "south/B", domain}


def test_a_patient_of_a_source_is_recognised_in_a_plain_table(config, tmp_path):
    data = data_of(config)
    seen = Seen.of(Collection.load(data, 8).split(data, 0))
    for number in (1, 2):
        picture(tmp_path / f"later/{number}.png", 90 + number)
    (tmp_path / "later/t.csv").write_text("path,label,group\n1.png,ill,17\n2.png,ill,71\n")
    later = Collection.load(DataConfig(path=str(tmp_path / "later/t.csv")), 8)
    assert [bool(reason) for reason in seen.recognise(later.keys).reasons] == [True, False]


def test_two_tables_of_one_source_may_use_the_same_ids(config):
    shutil.copytree("south", "later")
    sources = [
        {"name": "south", "path": f"{name}/t.csv", "label_map": "0=well,4=ill,9="} for name in ("south", "later")
    ]
    keys = {"data.sources": sources, "data.path_column": "id", "data.label_column": "grade"}
    manifest = read_manifest(data_of(config, keys))
    assert (manifest.domains, manifest.rows["path"].nunique()) == (("south",), 40)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.sources": [{"name": "a"}]}, "needs a name and a path"),
        ({"data.sources": ["north"]}, "keys and their values"),
        ({"data.sources": "north,south"}, "takes JSON"),
        ({"data.sources": [{"name": "a", "path": "north", "label_colum": "x"}]}, r"mean data\.sources\.label_column"),
        ({"data.sources": [{"name": "a", "path": "north", "sheet": 1}]}, "must be text"),
        ({"data.sources": [{"name": "a", "path": "nort"}]}, "source 'a'.*Did you mean"),
        ({"data.path": "south/t.csv"}, "the folder that their paths start from"),
    ],
)
def test_refusals(config, keys, message):
    with pytest.raises(UserError, match=message):
        read_manifest(data_of(config, keys))


def test_a_sweep_of_sources_trains_and_follows_them_when_they_move(config, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "carry_out", lambda task, *_: pdg_jax.train(task.config, task.folder))
    keys = tiny_keys({"data.path": ""})
    (run,) = pdg_jax.sweep(config, tmp_path / "sweep", targets="south", overrides=keys)
    results = json.loads((run / "results.json").read_text())
    assert results["targets"]["south"]["n"] == 20
    monkeypatch.chdir(tmp_path)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert pdg_jax.sweep(config, tmp_path / "sweep", targets="south", overrides=keys | {"data.path": moved}) == [run]
    assert pdg_jax.evaluate(run)["targets"] == results["targets"]
    on_a_source = pdg_jax.evaluate(run, moved / "north", overrides={"data.label_map": "no_dr=well,severe=ill"})
    assert (on_a_source["targets"], len(on_a_source["not_new"])) == ({}, 1)
    picture(moved / "south/scans/0.png", 99)
    with pytest.raises(UserError, match=r"data\.sources gives have changed"):
        pdg_jax.train(pdg_jax.load_config(config, keys | {"data.path": moved, "data.target": "south"}), run)


def test_a_blank_label_is_no_class(tmp_path):
    for name in ("a.png", "b.png", "c.png"):
        picture(tmp_path / name)
    (tmp_path / "labels.csv").write_text("path,label\na.png,mole\nb.png,\nc.png,wart\n")
    manifest = open_source(DataConfig(path=str(tmp_path / "labels.csv"))).manifest("optional")
    assert manifest.space == LabelSpace(("mole", "wart"))
    assert manifest.labels.known.tolist() == [True, False, True]
    with pytest.raises(UserError, match=r"(?s)1 image\(s\) have a blank or unknown label.*b\.png"):
        Manifest.create(manifest.rows)


def test_groups_line_up_with_files_when_a_label_map_drops_a_class(tmp_path):
    for index, folder in enumerate(("mole/ann", "unsure/bob", "wart/cy")):
        picture(tmp_path / folder / f"{index}.png")
    source = open_source(
        DataConfig(path=str(tmp_path), levels="class/group", label_map=("mole=a", "wart=b", "unsure="))
    )
    assert source.groups(ReaderLog())["group"].tolist() == [each.file.split("/")[-2] for each in source.files()]
