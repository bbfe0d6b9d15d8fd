import pytest

import pdg_jax
from pdg_jax.config import DataConfig
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.errors import UserError
from tests.support import picture


def labels_of(folder, header, *cells, **keys):
    lines = [f"{picture(folder / f'{at}.png', at).name},{row}" for at, row in enumerate(cells)]
    (folder / "labels.csv").write_text("\n".join([f"path,{header}", *lines]))
    manifest = read_manifest(DataConfig(path=str(folder / "labels.csv"), multilabel=True, **keys))
    return manifest.classes, manifest.labels.values.tolist()


def test_each_column_is_a_label_and_a_blank_is_unknown(tmp_path):
    found = labels_of(tmp_path, "mass,edema", "1,0", "No,", "0.0,TRUE", label_column="mass,edema")
    assert found == (("mass", "edema"), [[1, 0], [0, -1], [0, 1]])


def test_blanks_beside_minus_one_are_read_once_they_are_explained(tmp_path):
    table = ("mass,edema", "1.0,", "-1.0,0.0", ",1.0")
    with pytest.raises(UserError, match="blanks, '-1"):
        labels_of(tmp_path, *table, label_column="mass,edema")
    explained = labels_of(tmp_path, *table, label_column="mass,edema", label_map=("=absent", "-1=unknown"))
    assert explained[1] == [[1, 0], [-1, 0], [0, 1]]


@pytest.mark.parametrize("cell", ["Effusion|Mass", "mass; Effusion", '"Effusion, Mass"', "\"['Mass', 'Effusion']\""])
def test_one_cell_lists_its_labels(tmp_path, cell):
    found = labels_of(tmp_path, "label", "Mass", cell, "No Finding", label_map=("No Finding=",))
    assert found == (("Effusion", "Mass"), [[0, 1], [1, 1], [0, 0]])


@pytest.mark.parametrize(("cell", "words"), [("No Finding", "may mean that an image has no label"), ("", "a blank")])
def test_a_cell_that_may_mean_no_label_is_asked_about(tmp_path, cell, words):
    with pytest.raises(UserError, match=words):
        labels_of(tmp_path, "label,note", "Mass,a", "Effusion|Mass,b", f"{cell},c")


def test_a_misspelt_label_is_a_question(tmp_path):
    cells = ("Hernia", "Hernia.|Mass", "Mass")
    labels_of(tmp_path, "label", *cells)
    config = pdg_jax.load_config(
        "demo:probe", {"data.path": tmp_path / "labels.csv", "data.multilabel": True, "data.target": ""}
    )
    assert "data.label_map=Hernia.=Hernia;" in str(pdg_jax.audit(config)["findings"])
    assert labels_of(tmp_path, "label", *cells, label_map=("Hernia.=Hernia",))[0] == ("Hernia", "Mass")
