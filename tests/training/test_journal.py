import contextlib

from pdg_jax.training.journal import Journal


def test_time_spent_validating_is_not_shown_as_the_speed(tmp_path, caplog):
    caplog.set_level("INFO", "pdg_jax")
    with contextlib.closing(Journal(tmp_path, 0, 30, 6)) as journal:
        journal.write(10, {"loss": 0.5})
        journal.write(20, {"loss": 0.25, "validation/auc": 0.75})
    assert "images/s" in caplog.messages[0]
    assert caplog.messages[1] == "Step 20 of 30: loss 0.250, validation/auc 0.750"
