"""Runs of the first release, whose rules for reading data were fewer."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import pdg_jax
from pdg_jax import UserError
from pdg_jax.commands.sweep import _targets
from pdg_jax.commands.train import default_workdir
from pdg_jax.config import DataConfig
from pdg_jax.data.dataset import Collection
from pdg_jax.files.storage import write_json
from pdg_jax.runs.run_data import own_collection
from pdg_jax.store.run import Run
from tests.support import ROOT, picture, record_of


def first_release(root, folders, levels, **later):
    """A run on this tree. That release always took the first folders as `levels`."""
    for index, folder in enumerate(folders.split()):
        picture(root / folder / "1.png", index)
    read = Collection.load(DataConfig(path=str(root), levels=levels, infer_roles=False, draw_by_content=False), 8)
    record = record_of(ROOT / "tests/stored/1/broken") | later
    record["predictor"]["classes"] = list(read.manifest.classes)
    record["training_images"] = dict.fromkeys(read.manifest.domains, 1)
    record["fingerprints"]["data"] = read.fingerprint
    write_json(root / ".run/config.json", record)
    return Run(root / ".run")


@pytest.mark.parametrize(
    ("folders", "levels"),
    [
        ("train/x train/y test/x", "domain/class"),
        ("a/images/x a/images/y b/images/x", "domain/class"),
        ("train test", "class"),
    ],
)
def test_a_tree_that_is_now_read_differently_names_the_way_on(tmp_path, folders, levels):
    run, config = first_release(tmp_path, folders, levels), DataConfig(path=str(tmp_path))
    with pytest.raises(UserError, match=f"--config.data.levels={levels}"):
        own_collection(run, config)
    assert own_collection(run, dataclasses.replace(config, levels=levels))


def test_split_folders_that_were_named_as_domains_are_read_as_before(tmp_path):
    run = first_release(tmp_path, "train/x train/y valid/x test/x", "domain/class")
    config = DataConfig(path=str(tmp_path), target="test", validation_domains="valid")
    assert list(own_collection(run, config).split(config, 0).parts.targets) == ["test"]
    assert _targets(dataclasses.replace(config, target="", validation_domains=""), "test", "validation") == {
        ("test",): ["train"]
    }
    with pytest.raises(UserError, match=r"data\.levels=domain/class"):
        own_collection(run, dataclasses.replace(config, target=""))


@pytest.mark.parametrize(("folders", "later"), [("a/x a/y", {}), ("train/x test/y", {"reading_rules": 2})])
def test_data_that_did_change_are_blamed(tmp_path, folders, later):
    run = first_release(tmp_path, folders, "", **later)
    picture(tmp_path / folders.split()[0] / "1.png", 9)
    with pytest.raises(UserError, match="have changed"):
        own_collection(run, DataConfig(path=str(tmp_path)))


@pytest.fixture
def requested(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", tmp_path / "1"))
    return json.loads(Path("broken/config.json").read_text())["requested"]


def test_a_refusal_changes_nothing(requested):
    def files():
        return {file: file.read_bytes() for file in Path("broken").rglob("[!.]*") if file.is_file()}

    before = files()
    with pytest.raises(UserError, match="classes x, y, in that order"):
        pdg_jax.train(requested | {"data": requested["data"] | {"classes": "y,x"}}, "broken")
    assert files() == before


def test_the_same_command_finds_the_folder_that_the_first_release_named(requested):
    folder = Path(shutil.copytree("broken", "runs/pldg-ca4f83a5"))
    # A run records an absolute path, but the stored one has to work in any checkout.
    requested["data"]["path"] = str(Path("labels.csv").absolute())
    write_json(folder / "config.json", record_of(folder) | {"requested": requested})
    assert default_workdir(requested) == folder
    assert default_workdir(requested | {"method": requested["method"] | {"gate": True}}) == folder
    assert default_workdir(requested | {"data": requested["data"] | {"classes": "x,y"}}) != folder
