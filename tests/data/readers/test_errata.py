"""The benchmarks' known errors, and the runs that were begun without their corrections."""

import json

import pytest

import pdg_jax
from pdg_jax.config import DataConfig
from pdg_jax.data import prepare
from pdg_jax.data.dataset import Collection
from pdg_jax.data.readers.sources import read_manifest
from pdg_jax.store.upgrade.records import NO_ERRATA
from pdg_jax.sweeps import launch
from tests.data.readers.test_benchmarks import pictures, retina, skin, table
from tests.support import tiny_backbone

# Four wrong grades, a pair of duplicates, and one of another pair.
PUBLISHED = {
    "20051020_63045_0100_PP": 3,
    "20051020_64007_0100_PP": 1,
    "20051020_63936_0100_PP": 3,
    "20060523_48477_0100_PP": 2,
    "20051202_55626_0400_PP": 2,
    "20051205_33025_0400_PP": 3,
    "20051202_54744_0400_PP": 1,
}


def messidor_sheets(root):
    names = [f"{name}.tif" for name in PUBLISHED]
    sheet = {"Image name": names, "Retinopathy grade": list(PUBLISHED.values())}
    table(root / "Messidor-1/Base33/Annotation_Base33.xlsx", **sheet)
    pictures(root / "Messidor-1/Base33", names)


def messidor_tree(root):
    pictures(root / "Messidor-1", [f"{grade}/{name}.png" for name, grade in PUBLISHED.items()])


def read(root, benchmark, **keys):
    return read_manifest(DataConfig(path=str(root), benchmark=benchmark, **keys))


def grades(manifest, domain="Messidor-1"):
    rows = manifest.rows[manifest.rows["domain"] == domain]
    return {file.rpartition("/")[2][:-4]: int(label) for file, label in zip(rows["file"], rows["label"], strict=True)}


@pytest.mark.parametrize("write", [messidor_sheets, messidor_tree])
def test_messidors_grades_are_corrected_and_a_duplicate_is_kept_once(write, tmp_path):
    write(tmp_path)
    manifest = read(tmp_path, "retinopathy")
    assert [grades(manifest).get(name) for name in PUBLISHED] == [0, 3, 1, 3, 2, None, 1]
    assert "4 grade(s) are corrected, and 1 duplicate(s)" in manifest.notes[-1]
    assert grades(read(tmp_path, "retinopathy", errata=False)) == PUBLISHED


def test_messidor_2_keeps_its_own_grades_and_shares_a_duplicate_under_either_name(tmp_path):
    messidor_tree(tmp_path)
    own = {"20051020_63045_0100_PP": 2, "20051205_33025_0400_PP": 3, "20051202_55582_0400_PP": 1, "IM000001": 0}
    pictures(tmp_path / "Messidor-2", [f"{grade}/{name}.png" for name, grade in own.items()])
    manifest = read(tmp_path, "retinopathy", target="Messidor-2")
    assert grades(manifest, "Messidor-2") == own
    assert set(grades(manifest)) == set(list(PUBLISHED)[1:4])
    assert list(grades(read(tmp_path, "retinopathy", target="Messidor-1"), "Messidor-2")) == ["IM000001"]


def test_an_unknown_source_of_retinas_is_named(tmp_path):
    messidor_tree(tmp_path)
    pictures(tmp_path / "IDRiD", ["0/a.jpg"])
    assert [(each.kind, each.examples) for each in read(tmp_path, "retinopathy").findings] == [
        ("folders_ignored", [["IDRiD"]])
    ]


def test_the_photograph_that_derm7pt_lacks_is_left_out_and_any_other_is_refused_at_once(tmp_path, monkeypatch):
    skin(tmp_path)
    table(tmp_path / "atlas-clinical-all.csv", image=["fbb0", "nbl051", "fbb1"], label=[1, 1, 0])
    config = DataConfig(path=str(tmp_path), benchmark="melanoma")
    manifest = Collection.load(config, 12).manifest
    assert manifest.rows["label"][manifest.rows["domain"] == "derm7pt_clinical"].tolist() == ["melanoma", "benign"]
    assert "nbl051 is left out" in manifest.notes[-1]

    pictures(tmp_path / "release_v0/images", ["NBL/Nbl051.jpg"])
    assert (read_manifest(config).rows["domain"] == "derm7pt_clinical").sum() == 3

    (tmp_path / "release_v0/images/A1l/Fbb1.jpg").unlink()
    monkeypatch.setattr(prepare, "_write", lambda *_: pytest.fail("The images were decoded first."))
    with pytest.raises(pdg_jax.UserError, match=r"(?s)1 image\(s\) that the benchmark lists are missing.*fbb1"):
        Collection.load(config, 12)


def forget_the_key(file, **changes):
    def without(entries):
        return {key: value for key, value in entries if key not in ("errata", "data.errata")}

    file.write_text(json.dumps(json.loads(file.read_text(), object_pairs_hook=without) | changes))


def test_a_sweep_from_before_the_errata_opens_and_goes_on_without_them(tmp_path, monkeypatch, caplog, quick_runs):
    monkeypatch.setattr(launch, "carry_out", lambda task, *_: pdg_jax.train(task.config, task.folder))
    retina(tmp_path / "data")
    messidor_sheets(tmp_path / "data")
    keys = {"data.path": tmp_path / "data", "model.pretrained": tiny_backbone(), "model.image_size": 12}

    def sweep(seeds, more):
        return pdg_jax.sweep(
            "retinopathy:probe", tmp_path / "sweep", targets="Messidor-1", seeds=seeds, overrides=keys | more
        )

    (first,) = sweep([0], {"data.errata": False})
    forget_the_key(first / "config.json", format_version=3)
    forget_the_key(tmp_path / "sweep/sweep.json")
    stored = json.loads((first / "results.json").read_text())
    assert pdg_jax.evaluate(first) == stored | {"notes": [*stored["notes"], f"This run {NO_ERRATA}"]}
    records = [json.loads((run / "config.json").read_text()) for run in sweep([0, 1], {})]
    assert "without Messidor-1's errata" in caplog.text
    assert records[0]["fingerprints"] == records[1]["fingerprints"]
