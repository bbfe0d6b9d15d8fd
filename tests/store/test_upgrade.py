"""Reading never writes, and a record that is written again still says all that the upgrade found."""

import shutil

import pytest
from msgspec.structs import replace

from pdg_jax.store.opening import open_stored
from pdg_jax.store.records import ProgressRecord, SelectionRecord
from pdg_jax.store.run import VERSION, Run
from pdg_jax.store.upgrade.records import progress, run_record
from tests.support import ROOT, record_of

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("folder", ["1/broken", "2/broken", "3/broken", "3b/stamped", "3b/own-stopped"])
def test_a_resume_writes_the_upgraded_record_whole(folder, tmp_path):
    shutil.copy(STORED / folder / "config.json", tmp_path)
    upgraded = Run(tmp_path).record
    assert record_of(tmp_path) == record_of(STORED / folder)
    Run(tmp_path).note_machine(0, {"devices": "other"})
    assert record_of(tmp_path)["format_version"] == VERSION
    assert Run(tmp_path).record == replace(upgraded, machines=({"after_step": 0, "devices": "other"},))
    assert upgraded.first_decoder == (folder in ("1/broken", "3b/stamped"))


def test_a_model_passes_on_only_what_was_chosen_for_it():
    guessed, adapted = (open_stored(STORED / folder).task for folder in ("3b/own", "3/bundle"))
    assert (guessed.positive, guessed.flips, guessed.group_rule) == ("", "auto", "auto")
    assert (adapted.positive, adapted.sensitivity) == ("x", 0.9)


@pytest.mark.parametrize(("first_candidate", "kept"), [(2, 2), (3, 0)])
def test_a_best_step_from_before_the_moving_average_is_forgotten(first_candidate, kept):
    stored = ProgressRecord(2, selection=SelectionRecord(best_step=2, best_score=0.5, stale=1))
    assert progress(stored, first_candidate).selection.best_step == kept


@pytest.mark.parametrize(("classes", "warns"), [(["abnormal", "normal"], True), (["benign", "malignant"], False)])
def test_a_guessed_positive_class_has_a_caveat_unless_the_names_confirm_it(classes, warns):
    stored = record_of(STORED / "3b/own")
    stored["predictor"]["classes"], stored["data"]["positive"] = classes, classes[1]
    assert any("only because it sorts last" in each for each in run_record(stored, STORED, "")["caveats"]) == warns
