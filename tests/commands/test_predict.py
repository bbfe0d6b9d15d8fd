import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pdg_jax
from pdg_jax.files.spreadsheets import read_csv, write_csv


def test_a_table_keeps_its_order_and_a_bad_row_gets_an_error(clinic, tmp_path, monkeypatch):
    monkeypatch.setattr("pdg_jax.devices.passes.MOST_IMAGES", 16)
    run, table, _ = clinic
    scored = pd.read_csv(run / "predictions.csv")[::-1]
    (tmp_path / "page.jpg").write_text("<html>")
    Image.new("RGB", (9, 9), "magenta").save(tmp_path / "=odd.png")
    paths = ["page.jpg", "absent.png", *(str(table.parent / path) for path in scored["path"]), "=odd.png"]
    pd.DataFrame({"path": paths}).to_csv(tmp_path / "new.csv")
    found = pd.read_csv(pdg_jax.predict(run, tmp_path / "new.csv", tmp_path / "out.csv"))
    assert found["path"].tolist() == [*paths[:-1], "'=odd.png"]
    assert found["error"].notna().tolist() == found["prediction"].isna().tolist() == [True, True] + [False] * 41
    np.testing.assert_allclose(found["p_ill"][2:-1], scored["p_ill"], atol=1e-5)
    np.testing.assert_allclose(found[["weight_chalk", "weight_grain", "weight_ink"]][2:].sum(axis=1), 1, atol=1e-5)
    assert found["unfamiliar"].iloc[-1]


def test_a_table_of_which_no_image_is_found_gets_a_warning(clinic, tmp_path, caplog):
    (tmp_path / "new.csv").write_text("path,site\na.png,east\npath,site\nb.png,west\n")
    found = pd.read_csv(pdg_jax.predict(clinic[0], tmp_path / "new.csv", tmp_path / "out.csv"))
    assert found["path"].tolist() == ["a.png", "b.png"]
    assert "check data.image_folder" in caplog.text


def test_one_image_and_a_tree(clinic, tmp_path):
    folder = clinic[1].parent / "shapes/ink"
    tree = pd.read_csv(pdg_jax.predict(clinic[0], folder, tmp_path / "tree.csv"))
    one = pd.read_csv(pdg_jax.predict(clinic[0], folder / "cross/0000.png", tmp_path / "one.csv"))
    assert tree["path"].tolist() == sorted(map(str, folder.glob("*/*")))
    pd.testing.assert_frame_equal(one, tree[:1])


def test_other_labelled_data_must_have_the_models_classes(clinic):
    with pytest.raises(pdg_jax.UserError, match="does not know: cross, disc"):
        pdg_jax.evaluate(clinic[0], clinic[1].parent / "shapes")


def test_formulas_are_written_as_text_and_read_back(tmp_path):
    cells = ["=1+1", "+x", "@a", "-1", "'=2", "007", "NA", "'quoted"]
    write_csv(tmp_path / "a.csv", pd.DataFrame({"=name": cells}))
    assert (tmp_path / "a.csv").read_text().split()[:5] == ["'=name", "'=1+1", "'+x", "'@a", "-1"]
    assert read_csv(tmp_path / "a.csv").iloc[:, 0].tolist() == cells


def test_out_never_replaces_the_data_or_the_runs_own_files(clinic):
    run, table, _ = clinic
    for out in (table, run / "predictions.csv", run / "calibration.safetensors"):
        with pytest.raises(pdg_jax.UserError, match="--out"):
            pdg_jax.predict(run, table.parent / "shapes", out)
    other = table.with_name("other.csv")
    with pytest.raises(pdg_jax.UserError, match="--out"):
        pdg_jax.predict(run, table, other, overrides={"data.path": other})
    for out in (table, run / "config.json"):
        with pytest.raises(pdg_jax.UserError, match="--out"):
            pdg_jax.evaluate(run, out=out)


def test_groups_that_may_be_several_patients_are_never_pooled(clinic, tmp_path):
    rows = pd.read_csv(clinic[1])[:4]
    rows = rows.assign(path=[clinic[1].parent / path for path in rows["path"]], group=["1", "1", "NA", "NA"])
    rows.drop(columns="domain").assign(Hospital_name=list("abaa"), cohort="one").to_csv(tmp_path / "new.csv")
    arguments, groups = (clinic[0], tmp_path / "new.csv", tmp_path / "out.csv"), tmp_path / "groups.csv"
    with pytest.raises(pdg_jax.UserError, match=r"data\.domain_column=Hospital_name"):
        pdg_jax.predict(*arguments, groups=groups)
    for heading, images in (("Hospital_name", [1, 1, 1, 1]), ("", [2, 1, 1])):
        pdg_jax.predict(*arguments, groups=groups, overrides={"data.domain_column": heading})
        assert pd.read_csv(groups)["images"].tolist() == images
