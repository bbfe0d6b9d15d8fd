"""A damaged, cut or edited file is named or made again. A bundle runs no code, and seen images are not called new."""

import json
import re
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pdg_jax
from pdg_jax.reporting.mistakes import mistakes
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.runs.run_data import own_dataset
from pdg_jax.store.checkpoint import Checkpoints
from pdg_jax.store.records import ProgressRecord
from tests.support import ROOT

OLD_RUN = "sweep/pldg--b--seed0"


@pytest.fixture
def run(clinic, tmp_path):
    return shutil.copytree(clinic[0], tmp_path / "run")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", tmp_path / "1"))
    return tmp_path / "1"


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("part", ["selected", "state"])
def test_bytes_zeroed_inside_a_checkpoints_array_are_noticed(tmp_path, part):
    """Random numbers are stored as they are, so that nothing fails to decompress."""
    arrays = {"w": np.random.default_rng(0).integers(2**32, size=50_000, dtype=np.uint32)}
    state = {"w": jnp.asarray(arrays["w"]), "key": jax.random.key(0), "flag": jnp.array(True)}
    with Checkpoints(tmp_path, writing=True) as checkpoints:
        checkpoints.save(1, state, ProgressRecord(1), selected=arrays)

    def restore():
        return Checkpoints(tmp_path).state(state) if part == "state" else Checkpoints(tmp_path).arrays(part)

    np.testing.assert_array_equal(restore()["w"], arrays["w"])
    file = max((tmp_path / "checkpoints/1" / part).rglob("d/*"), key=lambda each: each.stat().st_size)
    whole = file.read_bytes()
    file.write_bytes(whole[:100_000] + bytes(512) + whole[100_512:])
    with pytest.raises(pdg_jax.UserError, match=f"checkpoints/1 is damaged.*{part!r} differs"):
        restore()


def test_an_array_that_fails_to_decompress_prints_no_traceback_for_the_others(tmp_path, monkeypatch):
    printed = []
    monkeypatch.setattr("sys.unraisablehook", printed.append)
    arrays = {f"w{at}": np.random.default_rng(at).random(20_000) for at in range(60)}
    with Checkpoints(tmp_path, writing=True) as checkpoints:
        checkpoints.save(1, {}, ProgressRecord(1), selected=arrays)
    file = max((tmp_path / "checkpoints/1/selected").rglob("d/*"), key=lambda each: each.stat().st_size)
    file.write_bytes(bytes(1000) + file.read_bytes()[1000:])
    for _ in range(2):
        with pytest.raises(pdg_jax.UserError, match="is damaged"):
            Checkpoints(tmp_path).arrays("selected")
    time.sleep(0.5)  # For the other reads to end.
    assert not printed


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.json", cut),
        ("config.json", lambda file: edit(file, lambda record: record["predictor"]["classes"].reverse())),
        ("config.json", lambda file: edit(file, lambda record: record["train"].pop("metric"))),
        ("config.json", lambda file: edit(file, lambda record: record.update(seed="one"))),
        ("config.json", lambda file: edit(file, lambda record: record.pop("format_version"))),
        ("results.json", cut),
        ("results.json", lambda file: file.write_text("[]")),
        ("results.json", lambda file: edit(file, lambda results: results["targets"]["poster"].update(auc=2))),
        ("digests.json", cut),
        ("checkpoints", shutil.rmtree),
        ("checkpoints", lambda folder: cut(next(folder.glob("*/progress/metadata")))),
        ("checkpoints", lambda folder: shutil.rmtree(next(folder.glob("*/selected")))),
    ],
)
def test_export_names_a_runs_damaged_file_and_writes_nothing(run, tmp_path, name, damage):
    damage(run / name)
    with pytest.raises(pdg_jax.UserError, match=re.escape(name)):
        pdg_jax.export(run, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def test_a_lost_calibration_is_fitted_again_while_the_data_are_there(clinic, run):
    expected = pdg_jax.load_model(clinic[0]).calibration.tensors()
    flip_last_byte(run / "calibration.safetensors")
    found = pdg_jax.load_model(run).calibration.tensors()
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5)
    (run / "calibration.safetensors").unlink()
    edit(run / "config.json", lambda record: record["data"].update(path=str(run / "gone.csv")))
    with pytest.raises(pdg_jax.UserError, match=r"calibration\.safetensors is missing"):
        pdg_jax.export(run, run.parent / "bundle")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", cut),
        ("model.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-4] + b"\xff" * 4)),
        ("calibration.safetensors", lambda file: file.unlink()),
        ("bundle.json", lambda file: file.unlink()),
        ("bundle.json", lambda file: edit(file, lambda about: about["predictor"].pop("flips"))),
        ("bundle.json", lambda file: edit(file, lambda about: about["predictor"]["classes"].append("z"))),
    ],
)
def test_a_bundle_without_digests_is_checked_as_far_as_it_can_be(stored, name, damage):
    damage(stored / "bundle" / name)
    with pytest.raises(pdg_jax.UserError, match=re.escape(name)):
        pdg_jax.predict("bundle", "labels.csv", "now.csv")


def test_a_threshold_edited_in_a_bundles_description_gets_a_warning(stored, caplog):
    edit(stored / "bundle/bundle.json", lambda about: about.update(threshold=0.9))
    assert pdg_jax.load_model(stored / "bundle").calibration.threshold < 0.9
    assert "threshold is 0.9" in caplog.text


MARKING = "open('MARK', 'w').close()\nfrom pdg_jax.methods import PLDG as Mine\n"


@pytest.mark.parametrize("name", ["mine.py:Mine", "mine.Mine"])
def test_a_bundle_of_a_users_method_answers_from_its_graph_and_imports_nothing(stored, name, use_devices):
    use_devices(2)
    (stored / "mine.py").write_text(MARKING)
    edit(stored / "bundle/bundle.json", lambda about: about["predictor"]["method"].update(name=name))
    found = pd.read_csv(pdg_jax.predict("bundle", "labels.csv", "now.csv"))
    pd.testing.assert_frame_equal(found, pd.read_csv("answers.csv"), atol=1e-4, rtol=1e-2)
    with pytest.raises(pdg_jax.UserError, match="never imported"):
        _ = pdg_jax.load_model(stored / "bundle").module
    assert not (stored / "MARK").exists()
    cut(stored / "bundle/model.stablehlo")
    with pytest.raises(pdg_jax.UserError, match=r"model\.stablehlo is damaged"):
        pdg_jax.predict("bundle", "labels.csv", "now.csv")


def test_a_run_names_its_methods_file_before_importing_it(stored, caplog):
    (stored / "theirs.py").write_text("raise SystemExit")
    edit(stored / OLD_RUN / "config.json", lambda record: record["predictor"]["method"].update(name="theirs.py:M"))
    with pytest.raises(SystemExit):
        pdg_jax.predict(OLD_RUN, "labels.csv", "now.csv")
    assert "Importing theirs.py:M" in caplog.text


def gallery(run):
    read = ReportedRun(run)
    dataset = own_dataset(read)
    (item,) = mistakes(read, dataset)
    return [(image.tobytes(), caption) for (image,), caption in item.images], read.predictions["poster"].groups.tolist()


def test_sorted_tables_give_the_same_mistakes_and_groups(run):
    before = gallery(run)
    for name, column in (("predictions.csv", "p_ill"), ("image_groups.csv", "group")):
        rows = pd.read_csv(run / name, dtype=str).sort_values(column, ascending=False)
        rows.to_csv(run / name, index=False, encoding="utf-8-sig", lineterminator="\r\n")
    assert gallery(run) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[1:],
        lambda rows: rows.drop(columns="p_ill"),
        lambda rows: rows.assign(label="other"),
        lambda rows: rows.assign(p_ill="0,5"),
    ],
)
def test_edited_predictions_are_named(run, change):
    change(pd.read_csv(run / "predictions.csv")).to_csv(run / "predictions.csv", index=False)
    with pytest.raises(pdg_jax.UserError, match=r"predictions\.csv was"):
        _ = ReportedRun(run).predictions


def test_a_report_goes_on_without_the_figures_of_damaged_files(stored):
    (stored / OLD_RUN / "predictions.csv").write_bytes(b"\xff\xfe")
    (stored / OLD_RUN / "metrics.jsonl").write_text("{\n")
    page = pdg_jax.report(OLD_RUN, analyses=False).read_text()
    assert all(words in page for words in ("predictions.csv is damaged", "metrics.jsonl is damaged", "accuracy"))


def test_evaluate_counts_the_images_and_patients_that_the_model_has_seen(clinic, tmp_path):
    run, table, results = clinic
    rows = pd.read_csv(table).query("domain in ('ink', 'poster')")
    rows["path"] = [shutil.copy(table.parent / path, tmp_path / f"{at}.png") for at, path in enumerate(rows["path"])]
    Image.new("RGB", (9, 9)).save(tmp_path / "later.png")
    pd.concat([rows, rows[:1].assign(path="later.png")]).to_csv(tmp_path / "again.csv", index=False)
    found = pdg_jax.evaluate(run, tmp_path / "again.csv")
    assert (found["not_new"]["ink"]["n"], found["leaks_removed"]) == (41, 41)
    assert found["targets"] == results["targets"]
    assert any("41 of the 41 images of ink trained or validated the model" in note for note in found["notes"])


def test_an_older_run_says_that_it_cannot_tell_what_it_has_seen(stored):
    guess, note = pdg_jax.evaluate(OLD_RUN, "labels.csv")["notes"]
    assert "are for y, only because it sorts last" in guess
    assert "kept no list of the images it learnt from" in note
