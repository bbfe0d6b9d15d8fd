"""The sentences that open a page must be true, above all in the corner cases."""

import fcntl
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

import pdg_jax
from pdg_jax.commands.printing import in_words
from pdg_jax.commands.train import default_workdir
from pdg_jax.config import DataConfig, Settings, TrainConfig
from pdg_jax.main import main
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.page import Section
from pdg_jax.reporting.run_summary import run_summary
from pdg_jax.reporting.runs import ReportedRun
from pdg_jax.reporting.sweep_summary import sweep_summary
from pdg_jax.reporting.verdicts import Measured
from pdg_jax.scoring.metrics import Decision, Scores
from pdg_jax.store import run_folder
from pdg_jax.store.listing import read_listing, write_listing
from pdg_jax.store.records import CalibrationRecord, Results
from tests.reporting.made_up import answers, fake, made_up_record
from tests.support import ROOT, run_with

BALANCED = np.arange(400) % 2


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    for module in ("scoring.metrics", "scoring.paired"):
        monkeypatch.setattr(f"pdg_jax.{module}.resamples_for", lambda images: 60)


def measure(labels, probabilities, groups=None, threshold=0.5):
    groups = np.arange(len(labels)) if groups is None else groups
    scores = Scores(labels, probabilities, Decision((1,), probabilities[:, 1], threshold))
    return Measured("", scores.block(), scores.intervals(groups), int(groups.max()) + 1)


def skilled(skill, labels=BALANCED, **options):
    return measure(labels, answers(labels, skill, max(labels.max() + 1, 2)), **options)


def stated(n=400, **scores):
    """Scores with a margin of 4 points."""
    intervals = {name: [value - 0.04, value + 0.04] for name, value in scores.items()}
    return Measured("", {"n": n, "majority_rate": 0.5} | scores, intervals, n)


def told(validation, metric="accuracy", sensitivity=None, sources="ab", validators="a", **targets):
    """The second of two classes is positive, and counts as named if a `sensitivity` is given."""
    train = TrainConfig(steps=2, eval_every=1, sensitivity=sensitivity or 0)
    settings = Settings(data=DataConfig(positive="ill"), train=train)
    record = replace(made_up_record(settings, sources), positive_is_guessed=sensitivity is None)
    results = {
        "metric": metric,
        "selected_step": 2,
        "validation_domains": {name: validation.block for name in validators if validation},
        "validation": validation and validation.block,
        "validation_intervals": validation and validation.intervals,
        "targets": {name: each.block for name, each in targets.items()},
        "target_intervals": {name: each.intervals for name, each in targets.items()},
        "targets_by_group": {name: {"n": each.units} for name, each in targets.items() if each.units < each.block["n"]},
        "calibration": CalibrationRecord(
            temperature=1, threshold=0.5, distance_threshold=None, positive="ill", positive_classes=["ill"]
        ),
        "group_rule": "mean",
    }
    return "\n".join(run_summary(run_with(Path("my run"), record=record), Results(method="erm", **results)))


def test_a_target_well_below_validation_is_to_be_adapted_to():
    assert told(stated(accuracy=0.95), site=stated(accuracy=0.7)).split("\n") == [
        "Adapt the model to site before you use it there, with some labelled images from the site:",
        "  pdg-jax adapt --workdir 'my run' --data PATH --out DIR",
        "Before you rely on the model, check what it looks at:",
        "  pdg-jax explain --workdir 'my run' --data PATH --out DIR",
        "On site (400 images), accuracy is 70.0% (95% interval 66.0 to 74.0). That is 25.0 points below source "
        "validation (95.0%). Its accuracy beats the majority-class baseline (50.0%).",
    ]


@pytest.mark.parametrize(
    ("accuracy", "words"),
    [
        (0.9, "10.0 points above source validation (80.0%). "),
        (0.8, "the same as on source validation (80.0%). "),
        (0.745, "5.5 points below source validation (80.0%), which is within the margin of error. "),
    ],
)
def test_a_target_that_did_not_fall_needs_no_adapting(accuracy, words):
    text = told(stated(accuracy=0.8), site=stated(accuracy=accuracy))
    assert words in text
    assert "adapt" not in text


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "macro_f1", "auc", "kappa"])
def test_a_model_at_chance_is_called_so_whatever_its_metric(metric):
    grades = np.arange(300) % 3
    text = told(skilled(3, grades), metric, site=skilled(0, grades))
    assert "The model is at chance" in text
    assert "cannot be distinguished from chance (50)" in text
    assert ("cannot be distinguished from chance (0)" in text) == (metric == "kappa")
    assert "at chance" not in told(skilled(3, grades), metric, site=skilled(1, grades))


def test_a_high_accuracy_that_is_only_the_majority_rate_is_at_chance():
    rare = (np.arange(400) < 40).astype(int)
    guesses = measure(rare, answers(rare, 0) * [0.1, 0.1] + [0.9, 0])
    text = told(guesses, site=guesses)
    assert "at chance, as far as these images show: its accuracy does not beat the majority-class" in text
    assert "pdg-jax audit" in text
    assert "adapt" not in text


def test_a_model_that_ranks_well_and_answers_badly_is_not_at_chance():
    rare = (np.arange(400) < 40).astype(int)
    text = told(skilled(3), "auc", site=skilled(1, rare))
    assert "does not beat the majority-class baseline (90.0%); its ROC-AUC is above chance (50)." in text
    assert "at chance" not in text


def test_swapped_labels_are_worse_than_chance():
    assert "The model is worse than chance" in told(skilled(3), site=skilled(-2))


@pytest.mark.parametrize(("images", "positives"), [(6, 3), (12, 6), (60, 2), (60, 30)])
def test_guessing_is_seldom_said_to_beat_chance(images, positives):
    labels = (np.arange(images) < positives).astype(int)
    verdicts = [measure(labels, answers(labels, 0, seed=seed)).verdicts(True) for seed in range(40)]
    assert all(sum(each[score] == 1 for each in verdicts) <= 3 for score in ("accuracy", "auc", "kappa"))


def test_a_perfect_score_has_the_exact_interval_unless_the_images_are_too_few():
    low = stats.binomtest(40, 40).proportion_ci().low
    assert f"100.0% (95% interval {100 * low:.1f} to 100.0)" in told(skilled(3), site=skilled(20, BALANCED[:40]))
    text = told(skilled(1), site=skilled(20, BALANCED[:4]))
    assert "accuracy is 100.0%. " in text
    assert "so small a sample shows little. There are too few images to show whether the model beats chance." in text
    assert "pdg-jax evaluate" in text


def test_groups_are_what_counts():
    assert "(400 images in 100 groups)" in told(skilled(3), site=skilled(3, groups=np.arange(400) // 4))
    assert "too few groups" in told(skilled(3), site=skilled(3, groups=np.arange(400) // 200))


@pytest.mark.parametrize("metric", ["auc", "kappa"])
def test_a_target_of_one_class_is_compared_with_nothing(metric):
    text = told(skilled(3), metric, 0.9, site=skilled(1, np.zeros(50, int)))
    assert "\nOn site (50 images), accuracy is" in text
    assert "of one class" in text
    assert not any(words in text for words in ("points", "baseline", "gives sensitivity"))


def test_without_a_target_or_validation():
    assert "--config.data.target=NAME" in told(skilled(3))
    text = told(skilled(3), sources="a")
    assert text.startswith("To judge the model, score labelled images from another site")
    assert "\nNo domain was held out" in text
    assert "On source validation (400 images)" in text
    assert "data.target" not in text
    assert "no scores on source validation" in told(None)
    assert "no scores on source validation" in told(None, site=skilled(3))


@pytest.mark.parametrize(
    ("asked", "sensitivity", "specificity", "words", "flag"),
    [
        (0.9, 0.73, 0.8, "So it misses the requested sensitivity there.", "0.9"),
        (0.9, 0.88, 0.8, "is within the margin of error of the requested 90%.", None),
        (0.9, 0.95, 0.3, "specificity 30.0% (26.0 to 34.0), against 90.0% and 80.0% on source validation.\n", "0.9"),
        (0, 0.6, 0.8, "The threshold for ill gives sensitivity 60.0%", "S"),
        (None, 0.6, 0.8, "baseline (50.0%).\n", None),
    ],
)
def test_whether_a_threshold_holds(asked, sensitivity, specificity, words, flag):
    site = stated(accuracy=0.8, sensitivity=sensitivity, specificity=specificity)
    text = told(stated(accuracy=0.8, sensitivity=0.9, specificity=0.8), sensitivity=asked, site=site)
    assert words in f"{text}\n"
    assert f"--out DIR --sensitivity {flag}\n" in text if flag else "adapt" not in text


def test_one_image_of_the_rarer_class_shows_nothing():
    labels = (np.arange(200) < 1).astype(int)
    text = told(skilled(3), site=skilled(20, labels))
    assert "There are too few images of the rarer class to show whether" in text
    assert "pdg-jax evaluate" in text
    assert not any(words in text for words in ("at chance", "adapt"))


@pytest.mark.parametrize("asked", [0, 0.9])
def test_one_missed_positive_is_no_fall(asked):
    labels = (np.arange(200) < 1).astype(int)
    missed = measure(labels, np.tile([0.9, 0.1], (200, 1)))
    assert "though the margin of error is not known" in told(skilled(3), "auc", asked, site=missed)
    text = told(skilled(3), "auc", asked, **dict.fromkeys("stuvw", missed))
    assert not any(words in text for words in ("Well below", "does not transfer", "adapt"))


def test_a_plain_failure_is_to_be_adapted_to_though_a_score_has_no_interval():
    assert "pdg-jax adapt" in told(skilled(20), "auc", site=skilled(1))
    assert "pdg-jax adapt" in told(skilled(3), "auc", 0.9, site=skilled(3, threshold=1.1))


def test_a_sources_test_part_is_no_new_site():
    good, poor = stated(accuracy=0.95), stated(accuracy=0.7)
    text = told(good, sources=["all"], validators=["all"], **{"all:test": poor})
    assert text.startswith("To judge the model, score labelled images from another site")
    assert "\nNo domain was held out, so" in text
    assert "adapt" not in text
    text = told(good, **{"a:test": poor, "site": poor})
    assert "Adapt the model to site before" in text
    assert "held out" not in text


def test_a_site_that_validated_is_named():
    text = told(skilled(3), validators=["north"])
    assert "images of north did not train the model, but they selected and calibrated" in text
    assert "nothing here says" not in text


def test_many_targets_are_told_together():
    sites = {f"s{at}": stated(accuracy=0.9, auc=0.9) for at in range(40)}
    sites |= {"bad": stated(accuracy=0.5, auc=0.5), "tiny": stated(3, accuracy=0.0)}
    *_, together, worst = told(stated(accuracy=0.9), **sites).split("\n")
    assert together.startswith("There are 42 targets. Their accuracy ranges from 0.0% on tiny to 90.0% on s39.")
    assert "Well below source validation: bad. At chance, as far as the images show: bad." in together
    assert together.endswith("and 32 more. Too small to judge, or of one class: tiny.")
    assert worst.startswith("On bad")


@pytest.mark.parametrize("folder", ["1/sweep", "1/sweep/pldg--b--seed0", "2/run"])
def test_stored_runs_of_two_images_claim_nothing(folder):
    path = ROOT / "tests/stored" / folder
    text = (
        in_words("sweep", {"workdir": path}, None) if path.name == "sweep" else " ".join(run_summary(ReportedRun(path)))
    )
    assert ("The threshold for x gives" in text) == ("threshold" in text) == (folder == "2/run")
    assert "too few images to show" in text
    assert not any(words in text for words in ("interval", "accuracy beats"))


def test_the_command_line_finds_a_run_that_was_given_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = pdg_jax.load_config("demo")
    run = shutil.copytree(ROOT / "tests/stored/2/run", default_workdir(config))
    text = in_words("train", {"config": config, "workdir": None}, ReportedRun(run).results.to_json())
    assert f"explain --workdir {run} " in text


def test_a_run_is_running_while_its_lock_is_held(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/2/broken", tmp_path / "run")
    assert "stopped" in run_summary(ReportedRun(run))[0]
    assert not (run / run_folder.LOCK).exists()
    (run / run_folder.METRICS).unlink()
    with run_folder.holding(run):
        page = pdg_jax.report(run).read_text()
        killed = shutil.copytree(run, tmp_path / "killed")
    assert "still running" in page
    assert "stopped" not in page
    assert "stopped" in run_summary(ReportedRun(killed))[0]
    with run_folder.holding(tmp_path / "new"), pytest.raises(pdg_jax.UserError, match="is starting"):
        pdg_jax.report(tmp_path / "new")


def test_asking_the_lock_neither_looks_like_a_run_nor_stops_one(tmp_path):
    for name in (run_folder.LOCK, run_folder.HOLDER):
        (tmp_path / name).touch()
    with (tmp_path / run_folder.LOCK).open() as asking:
        fcntl.flock(asking, fcntl.LOCK_SH)
        assert not run_folder.is_held(tmp_path)
        threading.Timer(0.1, fcntl.flock, (asking, fcntl.LOCK_UN)).start()
        with run_folder.holding(tmp_path):
            assert run_folder.is_held(tmp_path)


def swept(root, jobs, rule="validation"):
    write_listing(root, rule, jobs, {})
    return "\n".join(sweep_summary(Comparison(root)))


def grid(root, **scores):
    return [
        fake(root, variant, name, seed, validation=0.95, score=score)
        for variant, by_seed in scores.items()
        for name in "st"
        for seed, score in enumerate(by_seed)
    ]


def test_which_methods_can_be_told_apart(tmp_path):
    scores = {"erm": [0.6, 0.62, 0.61], "best": [0.8, 0.81, 0.82], "near": [0.85, 0.7, 0.79], "poor": [0.4] * 3}
    text = swept(tmp_path, grid(tmp_path, **scores))
    assert text.split("\n")[3] == (
        "best has the highest accuracy: 81.0% on average over 2 targets, with 3 seeds. best beats erm (20.0 points "
        "lower) and poor (41.0 points lower). best cannot be distinguished from near (3.0 points lower)."
    )
    assert "On t (100 images), accuracy is 81.0% (95% interval 72.0 to 90.0). That is 14.0 points below" in text
    assert "the majority-class baseline: poor on s and t." in text
    assert text.startswith("Train the model that you will deploy on all the domains")
    assert f"adapt --workdir {tmp_path}/best--s--seed0 " in text
    assert "--seeds" not in text


def test_the_others_are_compared_with_erm_too(tmp_path):
    text = swept(tmp_path / "a", grid(tmp_path / "a", erm=[0.5, 0.5], best=[0.9, 0.9], good=[0.7, 0.7]))
    assert " good beats erm.\n" in text
    text = swept(tmp_path / "b", grid(tmp_path / "b", erm=[0.5, 0.6], best=[0.7, 0.6], good=[0.6, 0.6]))
    assert " No method is shown to beat erm.\n" in text


def test_a_sweep_with_no_target_says_to_hold_one_out(tmp_path):
    job = replace(fake(tmp_path, target="all", validation=0.4), targets=[])
    file = tmp_path / job.folder / "results.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"targets": {}}))
    advice, held_out, chance = swept(tmp_path, [job]).split("\n")
    assert held_out.startswith("No domain was held out")
    assert "erm is at chance" in chance
    assert "--targets all" in advice


def test_a_sweep_on_a_test_part_held_nothing_out(tmp_path):
    job = replace(fake(tmp_path, target="a:test", validation=0.95, score=0.7), targets=[])
    (tmp_path / fake(tmp_path, target="a:test", score=None).folder).rename(tmp_path / job.folder)
    text = swept(tmp_path, [job])
    assert text.startswith("To compare the methods, hold out each domain in turn, with --targets all.\nNo domain was")
    assert "On a:test" in text
    assert not any(words in text for words in ("adapt", "data.target"))


def test_what_an_earlier_model_saw_comes_once_and_before_the_scores(tmp_path):
    jobs, note = grid(tmp_path, erm=[0.6, 0.7]), "40 of the 100 images of s are not new."
    for job in jobs[:2]:
        file = tmp_path / job.folder / run_folder.RECORD
        file.write_text(json.dumps(json.loads(file.read_text()) | {"earlier_model": {"notes": [note]}}))
    text = swept(tmp_path, jobs)
    assert f"{note}\nThe accuracy of erm is" in text
    assert text.count(note) == 1
    assert f"{note}\nOn s (" in "\n".join(run_summary(ReportedRun(tmp_path / jobs[0].folder)))


def test_unequal_budgets_are_told(tmp_path):
    jobs = [fake(tmp_path, "erm", steps=600, batch_size=6), fake(tmp_path, "coral", steps=150, batch_size=24)]
    assert "600 steps of 6 images for erm and 150 steps of 24 images for coral" in swept(tmp_path, jobs)


@pytest.mark.parametrize(
    ("recorded", "words"),
    [
        ([["float32"], ["bfloat16"], ["bfloat16"]], "1 run trained in float32 and 2 runs trained in bfloat16"),
        # The first was resumed on other devices.
        ([["bfloat16", "float32"], ["float32"]], "1 run trained in bfloat16 and 2 runs trained in float32"),
        ([["bfloat16"], ["bfloat16", "bfloat16"]], None),
        ([[], ["bfloat16"]], None),
    ],
)
def test_unequal_precisions_are_told(tmp_path, recorded, words):
    jobs = [fake(tmp_path, seed=seed) for seed in range(len(recorded))]
    for job, precisions in zip(jobs, recorded, strict=True):
        for step, precision in enumerate(precisions):
            ReportedRun(tmp_path / job.folder).note_machine(step, {"precision": precision})
    text = swept(tmp_path, jobs)
    assert text.startswith(f"Compare the runs with care: {words}, ") if words else "with care" not in text


def test_report_reads_a_sweep_once_and_prints_its_pages_sentences(tmp_path, monkeypatch, capsys):
    text, readings = swept(tmp_path, grid(tmp_path, erm=[0.6], best=[0.8])), []
    monkeypatch.setattr("pdg_jax.reporting.comparison.read_listing", lambda at: readings.append(at) or read_listing(at))
    monkeypatch.setattr("pdg_jax.commands.report._examples", lambda *_: [])
    monkeypatch.setattr("pdg_jax.commands.report.sweep_section", lambda *_: Section("Comparison", []))
    monkeypatch.setattr("pdg_jax.main._start_logging", lambda: None)
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.split() == text.split()
    assert "best has the highest accuracy" in (tmp_path / "report.html").read_text()
    assert len(readings) == 1


def test_one_seed_proves_no_gain(tmp_path):
    text = swept(tmp_path, grid(tmp_path, erm=[0.6], best=[0.8], same=[0.8]))
    assert "\nbest and same share the highest accuracy" in text
    assert "best leads erm (20.0 points lower) by more than the choice of images explains, but one seed" in text
    assert "best cannot be distinguished from same (0.0 points lower)" in text
    assert text.startswith("Before you choose a method, repeat the sweep's command with --seeds 0,1,2.")


def test_an_incomplete_sweep_says_what_each_run_is_doing(tmp_path):
    jobs = [fake(tmp_path, name, score=None) for name in ("busy", "failed", "stopped", "new")]
    busy, failed, stopped, _ = (tmp_path / job.folder for job in jobs)
    stopped.mkdir()
    (tmp_path / "logs").mkdir()
    for run in (busy, failed):
        (tmp_path / "logs" / f"{run.name}.failed").write_text("No memory.")
    assert swept(tmp_path, jobs) == (
        "Repeat the sweep's command: it is incomplete. Of its 4 runs: 0 finished, 2 failed, 1 stopped and 1 not "
        "started. The sweep's logs/ folder says why a run failed."
    )
    with run_folder.holding(tmp_path), run_folder.holding(busy):
        text = swept(tmp_path, [fake(tmp_path, score=0.9)])
    assert text.startswith("Wait for the sweep: it is incomplete. Of its 5 runs: 1 finished, 1 running, 1 failed and 2")
    assert "2 waiting. The sweep's logs/ folder says why a run failed. What follows is based on" in text
    assert "The accuracy of erm is 90.0% on t, with 1 seed. Too few runs of busy, failed, stopped and new" in text


def test_another_rule_is_told_by_the_step_that_it_chose(tmp_path):
    logged = {"target/t": [0.9, 0.7], "oracle/t": [0.5, 0.5], "validation": [0.99, 0.95]}
    text = swept(tmp_path, [fake(tmp_path, score=0.9, logged=logged)], "oracle")
    assert text.startswith("Do not quote these as fair scores. This is ORACLE")
    assert "accuracy is 70.0%. That is 25.0 points below source validation (95.0%)." in text


def test_methods_are_compared_only_on_the_same_data(tmp_path):
    jobs = [
        fake(tmp_path, f"{name}{bias}", score=score - bias / 4, curve=[name, "data.trap_bias", bias])
        for name, score in (("a", 0.9), ("b", 0.8))
        for bias in (0, 1)
    ]
    text = swept(tmp_path, jobs)
    assert "At data.trap_bias=1, a1 has the highest accuracy: 65.0%" in text
    assert "a0" not in text


def test_a_target_without_a_score_and_damaged_predictions_are_named(tmp_path):
    jobs = grid(tmp_path, erm=[0.6], new=[0.8])
    for job in jobs[::2]:
        file = tmp_path / job.folder / "results.json"
        results = json.loads(file.read_text())
        results["targets"]["s"]["accuracy"] = None
        file.write_text(json.dumps(results))
    (tmp_path / jobs[1].folder / "predictions.csv").write_text("")
    text = swept(tmp_path, jobs)
    assert "\nNo accuracy is defined on s" in text
    assert "80.0% on t, with 1 seed. Some run's predictions are damaged" in text
