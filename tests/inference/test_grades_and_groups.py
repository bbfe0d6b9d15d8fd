"""Ordered grades, several positive classes, and one answer for each patient."""

import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics

import pdg_jax
from pdg_jax.data.positive import positive_indices
from pdg_jax.inference.assessment import results_of
from pdg_jax.inference.predictor import Predictor
from pdg_jax.inference.results import summary
from pdg_jax.labels import LabelSpace
from pdg_jax.scoring.calibration import Calibration, prefers_expected_grade
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.records import Results
from pdg_jax.store.run import Run
from tests.support import record_of, shapes_copy, tiny_config

GRADES = ("none", "mild", "moderate", "severe")
COLUMNS = [f"p_{name}" for name in GRADES]


def scored(labels, probabilities, groups, calibration, classes=GRADES, kind="classes"):
    rows = pd.DataFrame({"label": np.array(classes)[labels], "group": groups, "domain": "site"})
    return PredictionTable.of_probabilities(np.array(probabilities), LabelSpace(classes, kind), calibration, rows)


def test_scores_of_grades_are_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=400)
    chances = special.softmax(-np.square(labels[:, None] - np.arange(4)) / 4 + rng.normal(size=(400, 4)), axis=1)
    fitted = Calibration(positive=(2, 3), threshold=0.4, by_expected_grade=True)
    block, summed = scored(labels, chances, "", fitted, kind="grades").block(), chances[:, 2] + chances[:, 3]
    rounded = np.round(chances @ [0, 1, 2, 3])
    assert block["kappa"] == pytest.approx(metrics.cohen_kappa_score(labels, rounded, weights="quadratic"))
    assert block["positive_auc"] == pytest.approx(metrics.roc_auc_score(labels >= 2, summed))
    assert block["sensitivity"] == pytest.approx(metrics.recall_score(labels >= 2, summed >= 0.4))
    assert scored(labels, chances, "", Calibration()).block()["kappa"] is None
    assert scored(labels, chances, "", Calibration(), ("0", "1", "2", "10")).block()["kappa"] > 0


def test_the_grade_rule_with_the_higher_kappa_is_chosen_and_a_tie_keeps_the_likeliest():
    chances = np.array([[0.9, 0.1, 0], [0.45, 0.15, 0.4], [0, 0.1, 0.9]])
    assert prefers_expected_grade(np.array([0, 1, 2]), chances)
    assert not prefers_expected_grade(np.array([0, 0, 2]), chances)
    assert not prefers_expected_grade(np.array([0, 1, 2]), np.eye(3))


@pytest.mark.parametrize(
    ("rule", "labels", "predictions", "positive"),
    [("mean", [0, 2, 1], [0, 2, 1], [0.3, 0.6, 0.1]), ("worst", [3, 2, 1], [3, 2, 1], [0.7, 0.65, 0.1])],
)
def test_a_patient_has_one_row_by_the_rule_and_no_label_changes_an_answer(rule, labels, predictions, positive):
    chances = [[0.9, 0, 0.1, 0], [0.3, 0, 0, 0.7], [0.9, 0, 0.1, 0]]
    chances += [[0, 0.45, 0.55, 0], [0, 0.35, 0.33, 0.32], [0, 0.9, 0.1, 0]]
    rest = (chances, ["a", "a", "a", "b", "b", ""], Calibration(positive=(2, 3), threshold=0.5))
    found = scored([0, 3, 0, 2, 1, 1], *rest, kind="grades").pooled(rule)
    assert found.rows["images"].tolist() == [3, 2, 1]
    assert (found.labels.tolist(), found.predictions.tolist()) == (labels, predictions)
    assert found.positive_probability == pytest.approx(positive)
    relabelled = scored([1, 2, 3, 0, 0, 2], *rest, kind="grades").pooled(rule)
    np.testing.assert_array_equal(relabelled.probabilities, found.probabilities)


def test_without_grades_the_worst_is_the_positive_class_wherever_it_sorts():
    rest = (["p", "p"], Calibration(positive=(0,)), ("cancer", "healthy"))
    found = scored([0, 1], [[0.6, 0.4], [0.1, 0.9]], *rest).pooled("worst")
    assert (found.labels.tolist(), found.predictions.tolist()) == ([0], [0])


def test_positive_classes_are_read_as_labels_are():
    assert positive_indices(" Severe, moderate", GRADES) == (2, 3)
    assert positive_indices("ill, badly", ("ill", "ill, badly", "well")) == (1,)
    for listed, message in (("mild,sever", "Did you mean severe"), (",".join(GRADES), "every class")):
        with pytest.raises(pdg_jax.UserError, match=message):
            positive_indices(listed, GRADES)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each patient has two eyes, and in one of five they differ in grade."""
    root = tmp_path_factory.mktemp("eyes")
    files = sorted(shapes_copy(root).glob("*/*/*"))
    grade = dict(zip(sorted({file.parent.name for file in files}), GRADES, strict=True))
    rows = [(file, grade[file.parent.name], file.parts[-3], f"p{(at + 1) // 2}") for at, file in enumerate(files)]
    rows = pd.DataFrame(rows, columns=["path", "label", "domain", "group"])
    rows.assign(group=rows["domain"] + rows["group"]).to_csv(root / "eyes.csv", index=False)
    return root / "eyes.csv"


@pytest.fixture(scope="module")
def graded(table):
    keys = {"data.path": table, "data.target": "poster", "data.classes": ",".join(GRADES), "train.metric": "kappa"}
    keys |= {"data.positive": "moderate,severe", "data.group_rule": "worst"}
    return table.parent / "run", pdg_jax.train(tiny_config("probe", keys), table.parent / "run")


@pytest.mark.parametrize("keys", [{"train.metric": "kappa"}, {"data.group_rule": "worst"}])
def test_what_needs_an_order_is_refused_for_words(table, tmp_path, keys):
    with pytest.raises(pdg_jax.UserError, match=r"--config\.data\.classes="):
        pdg_jax.train(tiny_config("probe", {"data.path": table, **keys}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_runs_scores_follow_from_its_tables(graded, table):
    run, results = graded
    validation, targets = (pd.read_csv(run / name) for name in ("validation.csv", "predictions.csv"))

    def kappa(rows, guesses):
        return metrics.cohen_kappa_score(rows["label"].map(GRADES.index), guesses, weights="quadratic", labels=range(4))

    rules = {"likeliest": lambda p: p.argmax(1), "expected": lambda p: np.round(p @ [0, 1, 2, 3])}
    tried = {name: kappa(validation, rule(validation[COLUMNS].to_numpy())) for name, rule in rules.items()}
    chosen = max(tried, key=tried.get)
    assert results["validation_kappa_by_grade_rule"] == pytest.approx(tried)
    assert results["calibration"]["grade_rule"] == chosen
    predicted, usual = targets["prediction"].map(GRADES.index), rules[chosen](targets[COLUMNS].values)
    assert results["targets"]["poster"]["kappa"] == pytest.approx(kappa(targets, predicted))
    # The grade rule holds wherever it agrees with the threshold.
    called = targets["positive_probability"] >= results["calibration"]["threshold"]
    assert (predicted >= 2).equals(called) and (predicted == usual).equals((usual >= 2) == called)
    np.testing.assert_allclose(targets["positive_probability"], targets["p_moderate"] + targets["p_severe"])

    eyes = targets.merge(pd.read_csv(table)[["path", "group"]]).groupby("group")
    worst = eyes[["label", "prediction"]].agg(lambda names: max(map(GRADES.index, names)))
    block = results["targets_by_group"]["poster"]
    assert (block["n"], block["groups_with_mixed_labels"]) == (21, 3)
    assert block["accuracy"] == pytest.approx(np.mean(worst["label"] == worst["prediction"]))
    assert "moderate or severe" in summary(msgspec.convert(results, Results))


def test_a_bundle_its_card_and_predict_keep_the_rules(graded, table, tmp_path):
    run, results = graded
    bundle = pdg_jax.export(run, tmp_path / "bundle")
    about, card = json.loads((bundle / "bundle.json").read_text()), (bundle / "README.md").read_text()
    assert (about["positive_classes"], about["group_rule"]) == (["moderate", "severe"], "worst")
    assert about["grade_rule"] == results["calibration"]["grade_rule"]
    assert all(words in card for words in ("Grades, from the lowest", "moderate or severe", "its worst image"))

    rows = pd.read_csv(table).query("domain == 'poster'")[["path", "group"]]
    rows.iloc[1, 1] = f" {rows.iloc[1, 1].upper()}"
    odd = pd.DataFrame({"path": ["absent.png", "gone.png", rows["path"].iloc[0]], "group": ["posterp61", "lost", ""]})
    pd.concat([rows, odd]).to_csv(tmp_path / "new.csv", index=False)
    pdg_jax.predict(bundle, tmp_path / "new.csv", tmp_path / "images.csv", groups=tmp_path / "patients.csv")
    found, expected = pd.read_csv(tmp_path / "patients.csv"), pd.read_csv(run / "groups.csv")
    shared = ["prediction", *COLUMNS, "expected_grade", "positive_probability", "above_threshold"]
    # One eye of this patient cannot be read, so the other cannot clear them.
    assert (found["prediction"][1], expected["prediction"][1]) == ("cannot be judged", "mild")
    pd.testing.assert_frame_equal(found[shared][:21].drop(1), expected[shared].drop(1), check_dtype=False, atol=1e-5)
    assert found["unreadable_images"].tolist() == [0, 1, *[0] * 19, 1, 0]
    assert found["error"].notna().tolist() == found["prediction"].isna().tolist() == [False] * 21 + [True, False]
    assert found["group"].iloc[-1] == rows["path"].iloc[0]
    with pytest.raises(pdg_jax.UserError, match="needs a table"):
        pdg_jax.predict(bundle, table.parent / "shapes", tmp_path / "a.csv", groups=tmp_path / "b.csv")


@pytest.fixture
def older(graded, tmp_path):
    """The same run, as a release without grades recorded it."""
    record = record_of(graded[0]) | {"format_version": 1}
    del record["predictor"]["grades"], record["predictor_digest"]
    (tmp_path / "config.json").write_text(json.dumps(record))
    return Run(tmp_path)


def test_an_older_runs_alphabetical_kappa_is_withheld(graded, older):
    (older.folder / "results.json").write_bytes((graded[0] / "results.json").read_bytes())
    assert older.results.targets["poster"]["kappa"] is older.results.target_intervals["poster"]["kappa"] is None
    assert "alphabetical" in older.results.notes[-1]


def test_an_older_run_that_finishes_on_alphabetical_kappa_says_so_once(older):
    trained = SimpleNamespace(predictor=Predictor.from_record(older.predictor), step=1, calibration=Calibration())
    collection = SimpleNamespace(prepared=SimpleNamespace(errors={}), manifest=SimpleNamespace(notes=()))
    empty = scored(np.zeros(0, int), np.zeros((0, 4)), "", Calibration())
    results = results_of(older, trained, collection, empty, empty)
    assert ["alphabetical" in note for note in results.notes] == [True]
    for notes in (results.notes, []):
        (older.folder / "results.json").write_text(json.dumps(results.to_json() | {"notes": notes}))
        assert Run(older.folder).results.notes == results.notes
