"""A clinical study from its table to its report: decisions, several labels, folds, subgroups and comparisons."""

import json
import runpy
import shutil

import filelock
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter
from scipy import special
from sklearn.metrics import roc_auc_score

import pdg_jax
from pdg_jax.errors import UserError
from pdg_jax.main import main
from pdg_jax.sweeps import launch
from tests.support import flags, shapes_copy, tiny_config

SEVERAL = {"data.multilabel": True, "data.label_column": "cross,round"}


@pytest.fixture(scope="session")
def study(shared_folder, session):
    """The keys of a table with patients, their sex and age, one label, and two that may occur together."""
    root = shared_folder / "study"
    with filelock.FileLock(shared_folder / "study.lock"):
        if not root.exists():
            rows, rng = [], np.random.default_rng(0)
            for index, file in enumerate(sorted(shapes_copy(root, 12).glob("*/*/*"))):
                site, shape, patient = *file.parts[-3:-1], index // 2
                labels = ("ill" if shape == "cross" else "well", int(shape == "cross"), int(shape in ("disc", "ring")))
                sex, age = ("F", "<b>=M")[patient % 2], 20 + patient % 50
                rows.append((file.relative_to(root), site, f"p{patient}", sex, age, *labels))
            table = pd.DataFrame(rows, columns=["path", "domain", "group", "sex", "age", "label", "cross", "round"])
            table["round"] = table["round"].astype(object).mask(rng.random(len(table)) < 0.1, "")
            table.to_csv(root / "labels.csv", index=False)
    return {"data.path": root / "labels.csv", "data.target": "poster", "data.validation_fraction": 0.34}


def shared_run(study, name, keys):
    folder = study["data.path"].parent / name
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "bundle").exists():
            pdg_jax.train(tiny_config("probe", study | keys), folder / "run")
            pdg_jax.export(folder / "run", folder / "bundle")
    return folder


@pytest.fixture
def referral(study):
    """In bfloat16, as a timed run often is, while its bundle has float32."""
    return shared_run(study, "referral", {"data.positive": "ill", "runtime.precision": "bfloat16"})


@pytest.fixture
def findings(study):
    return shared_run(study, "findings", SEVERAL)


@pytest.fixture
def in_this_process(monkeypatch):
    def train(pending, *_):
        pdg_jax.train(pending.config, pending.workdir)

    monkeypatch.setattr(launch, "launch_locally", lambda runs, _: list(map(train, runs)))


def files_of(study, count=None):
    table = pd.read_csv(study["data.path"]).query("domain == 'poster'")[:count]
    return [str(study["data.path"].parent / path) for path in table["path"]], table["group"].tolist()


def assert_same_rows(found, expected):
    found, expected = (pd.DataFrame(each).drop(columns="path", errors="ignore") for each in (found, expected))
    assert list(found) == list(expected)
    for name in expected:
        if expected[name].dtype.kind == "f":
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-3, atol=1e-4)
        else:
            assert list(found[name].astype(object).fillna("")) == list(expected[name].astype(object).fillna(""))


@pytest.mark.parametrize("model", ["referral", "findings"])
def test_predict_and_decide_and_the_bundle_give_one_decision(request, study, model, tmp_path):
    folder, (files, groups) = request.getfixturevalue(model), files_of(study)
    files, groups = [str(tmp_path / "black.png"), *files], ["dark", *groups]
    Image.new("RGB", (32, 32)).save(files[0])
    pd.DataFrame({"path": files, "group": groups}).to_csv(tmp_path / "new.csv", index=False)
    pdg_jax.predict(folder / "run", tmp_path / "new.csv", tmp_path / "out.csv", groups=tmp_path / "groups.csv")
    images, patients = (pd.read_csv(tmp_path / name) for name in ("out.csv", "groups.csv"))
    assert images["prediction"][0] == patients["prediction"][0] == "cannot be judged"
    assert images["prediction"].nunique() > 2
    for decide in (
        pdg_jax.load_model(folder / "run").decide,
        runpy.run_path(folder / "bundle/decide.py")["Decider"]().decide,
    ):
        assert_same_rows(decide(files), images.assign(error=""))
        assert_same_rows(decide(files, groups=groups), patients.assign(error=""))


def test_a_spoilt_image_is_never_called_well(referral, study):
    images = [Image.open(file).convert("RGB") for file in files_of(study, 8)[0]]
    spoilt = [
        each for one in images for each in (one.point(lambda x: x // 10), one.filter(ImageFilter.GaussianBlur(30)))
    ]
    found = pdg_jax.load_model(referral / "run").decide(spoilt)
    assert set(found["prediction"]) == {"cannot be judged"} and found["above_threshold"].isna().all()
    assert set(found["quality"][::2]) == {"too dark"}


def test_every_output_follows_the_threshold_for_patients(referral):
    results, rows = json.loads((referral / "run/results.json").read_text()), pd.read_csv(referral / "run/groups.csv")
    block, called = results["targets_by_group"]["poster"], rows["p_ill"] >= results["calibration"]["threshold"]
    assert results["calibration"]["decision"] == "group"
    assert (rows["prediction"] == "ill").equals(called)
    assert block["true_positives"] == (called & (rows["label"] == "ill")).sum()
    assert block["balanced_accuracy"] == pytest.approx((block["sensitivity"] + block["specificity"]) / 2)


def test_evaluate_takes_a_bundle_another_operating_point_and_subgroups(referral, study, tmp_path, capsys):
    files = files_of(study)[0]
    table = pd.read_csv(study["data.path"]).query("domain == 'poster'").assign(path=files)
    table.to_csv(tmp_path / "site.csv", index=False)
    arguments = [
        "evaluate",
        f"--workdir={referral}/bundle",
        f"--data={tmp_path}/site.csv",
        f"--out={tmp_path}/out.json",
    ]
    assert main([*arguments, "--threshold=0", "--by=sex,age:45"]) == 0
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["targets"]["poster"]["sensitivity"], found["targets"]["poster"]["specificity"]) == (1, 0)
    assert list(found["by"]["sex"]) == ["<b>=M", "F"]
    assert found["by"]["age"]["45 or more"]["n"] == (table["age"] >= 45).sum()
    assert "scores by sex" in capsys.readouterr().out
    assert pdg_jax.evaluate(referral / "run", sensitivity=1.0)["validation_by_group"]["sensitivity"] == 1
    assert pdg_jax.evaluate(referral / "run", by="sex")["by"]["sex"]["F"]["n"] == (table["sex"] == "F").sum()
    with pytest.raises(UserError, match="sex"):
        pdg_jax.evaluate(referral / "run", by="sez")


def test_the_report_has_what_a_reviewer_asks_for(referral, tmp_path):
    page = pdg_jax.report(referral / "run", out=tmp_path, analyses=False).read_text()
    assert page.index("the model finds") < page.index("The flow of images") < page.index(">Details</h2>")
    assert "<b>=M" not in page and "&lt;b&gt;=M" in page
    files = {each.name for each in (tmp_path / "report").iterdir()}
    assert {"decision.tex", "characteristics.csv", "subgroups1.csv", "decision_curve.pdf", "roc.svg"} <= files
    flow = pd.read_csv(tmp_path / "report/flow.csv", index_col=0)
    assert flow.iloc[0].tolist() == [192, 96] == flow.iloc[1:].sum().tolist()


def test_several_labels_go_through_every_command(findings, study, tmp_path):
    run, (files, _) = findings / "run", files_of(study)
    results, rows = json.loads((run / "results.json").read_text()), pd.read_csv(run / "predictions.csv")
    truth = pd.read_csv(study["data.path"]).set_index("path").loc[rows["path"]]
    for name in ("cross", "round"):
        known = truth[name].notna().to_numpy()
        expected = roc_auc_score(truth[name][known], rows[f"p_{name}"][known])
        assert results["targets"]["poster"]["labels"][name]["auc"] == pytest.approx(expected)
    assert pdg_jax.audit(tiny_config("probe", study | SEVERAL))["counts"]["poster"]["cross"] == 12
    assert "ROC-AUC by sex" in pdg_jax.report(run, out=tmp_path / "page").read_text()
    assert pdg_jax.load_model(run).heat_maps(files[:2], for_class="round").shape == (2, 12, 12)
    pd.read_csv(study["data.path"]).query("domain == 'poster'").assign(path=files).to_csv(
        tmp_path / "site.csv", index=False
    )
    assert set(pdg_jax.adapt(findings / "bundle", tmp_path / "site.csv", tmp_path / "site")["refit"]["labels"]) == {
        "cross",
        "round",
    }
    assert {"p_cross", "above_threshold_round"} <= set(pdg_jax.load_model(tmp_path / "site").decide(files[:2]))


@pytest.mark.parametrize(
    "method", ["erm", "doprompt", *(pytest.param(each, marks=pytest.mark.slow) for each in ("epvt", "pldg"))]
)
def test_a_method_learns_several_labels(study, method, tmp_path):
    pdg_jax.train(tiny_config(method, study | SEVERAL | {"train.steps": 24, "train.eval_every": 24}), tmp_path)
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert np.mean(losses[-6:]) < np.mean(losses[:6])


def test_a_method_for_one_label_refuses_several_by_name(study, tmp_path):
    with pytest.raises(UserError, match="selfreg needs one label"):
        pdg_jax.train(tiny_config("selfreg", study | SEVERAL), tmp_path)


@pytest.mark.usefixtures("quick_runs", "in_this_process")
def test_folds_keep_patients_together_and_join_as_an_ensemble(study, tmp_path):
    config, folder = tiny_config("erm", study | {"data.positive": "ill", "train.steps": 6}), tmp_path / "folds"
    results = pdg_jax.crossval(config, folder, folds=3)
    rows, table = pd.read_csv(folder / "predictions.csv"), pd.read_csv(study["data.path"])
    assert sorted(rows["path"]) == sorted(table.query("domain != 'poster'")["path"])
    assert rows.groupby("group")["fold"].nunique().max() == 1
    assert np.ptp(pd.crosstab(rows["fold"], rows["label"]), axis=0).max() <= 2
    assert results["validation"]["auc"] == pytest.approx(roc_auc_score(rows["label"] == "ill", rows["p_ill"]))
    for fold, held in rows.groupby("fold"):
        assert not set(held["path"]) & set(pd.read_csv(folder / f"fold{fold}/validation.csv")["path"])

    files = files_of(study)[0]
    logits = [np.log(pdg_jax.load_model(folder / f"fold{fold}").predict(files)) for fold in range(3)]
    expected = special.softmax(np.mean(logits, 0), axis=1)
    np.testing.assert_allclose(pdg_jax.load_model(folder).predict(files), expected, atol=1e-4)
    served = runpy.run_path(pdg_jax.export(folder, tmp_path / "bundle") / "decide.py")["Decider"]().decide(files)
    np.testing.assert_allclose([each["p_ill"] for each in served], expected[:, 0], atol=1e-4)
    assert pdg_jax.evaluate(folder)["targets"]["poster"]["auc"] == pytest.approx(results["targets"]["poster"]["auc"])
    assert "ensemble" in pdg_jax.report(folder).read_text() and (folder / "wrong_labels.html").exists()

    for name in ("fold1", "ensemble"):
        shutil.rmtree(folder / name)
    assert pdg_jax.crossval(config, folder, folds=3) == results
    with pytest.raises(UserError, match="has 3 folds"):
        pdg_jax.crossval(config, folder)


@pytest.mark.usefixtures("in_this_process")
def test_probes_for_several_labels_join_as_one_head(study, tmp_path):
    arguments = ["crossval", "--config=demo:probe", f"--workdir={tmp_path}", "--folds=2", *flags(study | SEVERAL)]
    assert main(arguments) == 0
    model, stored = pdg_jax.load_model(tmp_path), pd.read_csv(tmp_path / "ensemble/predictions.csv")
    found = model.predict([study["data.path"].parent / path for path in stored["path"]])
    np.testing.assert_allclose(found, stored[["p_cross", "p_round"]], atol=1e-4)
    assert model.features(files_of(study, 1)[0]).shape == (1, 16)


def test_more_folds_than_groups_are_refused_at_once(study, tmp_path):
    with pytest.raises(UserError, match="more than the 72 group"):
        pdg_jax.crossval(tiny_config("probe", study), tmp_path / "folds", folds=73)
    assert not (tmp_path / "folds").exists()


def test_models_are_compared_on_the_images_that_they_share(referral, study, tmp_path):
    keys = study | {"data.positive": "ill", "train.probe_c": 1e-4}
    weak = pdg_jax.train(tiny_config("probe", keys), tmp_path / "weak")["targets_by_group"]["poster"]["auc"]
    strong = json.loads((referral / "run/results.json").read_text())["targets_by_group"]["poster"]["auc"]
    assert main(["report", f"{referral}/run", f"{tmp_path}/weak", f"--out={tmp_path}/pair"]) == 0
    row = pd.read_csv(tmp_path / "pair/report/pair1-site1.csv", index_col=0).loc["ROC-AUC"]
    assert [float(each) for each in row[:2]] == pytest.approx([100 * strong, 100 * weak], abs=0.051)

    page = pdg_jax.report(referral / "run", referral / "bundle", out=tmp_path / "same", data=study["data.path"])
    assert "are not shown to differ. On 48 shared images" in page.read_text()
    with pytest.raises(UserError, match="is a bundle"):
        pdg_jax.report(referral / "run", referral / "bundle", out=tmp_path / "none")
    other = next(name for name in pd.read_csv(study["data.path"])["domain"] if name != "poster")
    pdg_jax.train(tiny_config("probe", keys | {"data.target": other}), tmp_path / "elsewhere")
    with pytest.raises(UserError, match="no image in common"):
        pdg_jax.report(referral / "run", tmp_path / "elsewhere", out=tmp_path / "none")
