import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from pdg_jax.config import DataConfig
from pdg_jax.data.images import decoding
from pdg_jax.data.prepare import prepare
from pdg_jax.inference.image_files import NewImages
from pdg_jax.inference.predictor import Predictor
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store.records import as_json
from tests.support import ROOT, TINY, picture, tiny_config


def predictor_of(keys):
    return Predictor.create(Experiment.parse(tiny_config()).with_keys(keys), TINY, ("a", "b"), ("all",))


def test_the_decoding_travels_with_the_model(tmp_path):
    frames = [Image.fromarray(np.full((12, 12), level, np.uint16)) for level in (100, 400)]
    frames[0].save(file := tmp_path / "stack.tif", save_all=True, append_images=frames[1:])
    predictor = Predictor.from_record(predictor_of({"data.grey_range": "0,1000", "data.frame": 1}).record())
    assert (decoding.load(file, 12, predictor.summary()["preprocess"]) == 102).all()
    prepared = prepare([str(file)], DataConfig(**predictor.data_keys()), 12)
    assert prepared.records.image(0).getpixel((0, 0)) == (102,) * 3
    assert predictor.with_decoding(DataConfig()) == predictor
    assert (
        decoding.load(file, 12, predictor.with_decoding(DataConfig(frame=0, grey_range="0,255")).recipe) == 100
    ).all()


def test_a_stored_model_keeps_its_description_and_its_decoder():
    predictor = predictor_of({"data.draft_decoder": True, "data.grey_range": "each_image", "data.frame": 0})
    assert not {"grey_range", "frame", "draft_decoder"} & set(as_json(predictor.record()))
    assert predictor.recipe == dataclasses.replace(predictor_of({}).recipe, draft_decoder=True)


@pytest.mark.parametrize(
    ("header", "overrides", "expected"),
    [
        ("scan,person,hospital", {}, ("scan", "person", "hospital")),
        ("path,group,hospital", {}, ("path", "group", "hospital")),
        ("scan,person,age", {}, ("scan", "person", "domain")),
        ("scan,group,age", {"data.group_column": "person"}, ("scan", "person", "domain")),
    ],
)
def test_a_bundle_gives_the_headings_that_a_new_table_has(tmp_path, header, overrides, expected):
    task = {"path_column": "scan", "group_column": "person", "domain_column": "hospital", "group_pattern": r"(\d+)_"}
    stored = json.loads((ROOT / "tests/stored/3/bundle/bundle.json").read_text())
    (tmp_path / "bundle.json").write_text(json.dumps(stored | {"task": task}))
    picture(tmp_path / "1_left.png")
    (tmp_path / "new.csv").write_text(f"{header}\n1_left.png,1,2\n")
    config = NewImages(tmp_path, tmp_path / "new.csv", overrides).source.config
    assert (config.path_column, config.group_column, config.domain_column) == expected
    assert config.group_pattern == ("" if config.group_column in header.split(",") else task["group_pattern"])


@pytest.mark.parametrize(("name", "pattern"), [("17_left.png", r"(\d+)_"), ("left.png", "")])
def test_a_bundles_group_pattern_is_used_where_it_fits(tmp_path, name, pattern):
    stored = json.loads((ROOT / "tests/stored/3/bundle/bundle.json").read_text())
    (tmp_path / "bundle.json").write_text(json.dumps(stored | {"task": {"group_pattern": r"(\d+)_"}}))
    picture(tmp_path / "images" / name)
    assert NewImages(tmp_path, tmp_path / "images", {}).source.config.group_pattern == pattern
