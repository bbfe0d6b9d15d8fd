import json
import re
import shutil
from unittest import mock

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image, ImageOps
from scipy import special

import pdg_jax
from pdg_jax.adaptation import fitting
from pdg_jax.adaptation.adapting import known_positive, table_to_label
from pdg_jax.adaptation.site import Site
from pdg_jax.commands import adapt as command
from pdg_jax.config import DataConfig
from pdg_jax.data.readers.inherited import read_partly_labelled, renamed_classes, with_task
from pdg_jax.data.readers.labels import parse_map
from pdg_jax.data.readers.synthetic import shapes_folder
from pdg_jax.files.storage import file_digest, read_tensors
from pdg_jax.inference.earlier_model import with_inherited
from pdg_jax.labels import LabelSpace
from pdg_jax.main import main
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring.table import PredictionTable
from pdg_jax.store.records import ModelTask
from pdg_jax.store.seen import NO_PATIENTS
from tests.support import ROOT, picture

CLASSES = ("healthy", "ill")


def digests(folder):
    return {file: file_digest(file) for file in folder.rglob("*") if file.is_file()}


# The site's folder, without the labels of the tables in it.
NO_LABELS = {"data.label_column": ""}


@pytest.fixture(scope="module")
def site(clinic, tmp_path_factory):
    """60 labelled images in pairs and 20 unlabelled. The ill are tinted here, which the model was never shown."""
    root, rows, rng = tmp_path_factory.mktemp("site"), [], np.random.default_rng(0)
    for shape, label, tint in (("cross", "ill", "orange"), ("disc", "healthy", "white")):
        for index, file in enumerate(sorted(shapes_folder("shapes:30").glob(f"*/{shape}/002*"))):
            # Without a grain of their own, two drawn discs can be near copies.
            grey = np.asarray(Image.open(file).convert("L")) + rng.normal(0, 20, (32, 32))
            grey = Image.fromarray(grey.clip(0, 255).astype(np.uint8))
            ImageOps.colorize(grey, "grey", tint).save(root / f"{shape}{index}.png")
            rows.append((f"{shape}{index}.png", label if index < 30 else "", f"person-{shape}{index // 2}"))
    table = pd.DataFrame(rows, columns=["path", "label", "group"])
    table.to_csv(root / "site.csv", index=False)
    (root / "=torn.png").write_bytes((root / "disc0.png").read_bytes()[:40])
    trained_on = pd.read_csv(clinic[1]).query("domain == 'ink'")[:10]
    others = [[clinic[1].parent / path, "ILL", ""] for path in trained_on["path"]] + [["=torn.png", "ill", ""]]
    pd.concat([table, pd.DataFrame(others, columns=table.columns)]).to_csv(root / "untidy.csv", index=False)
    return root


@pytest.fixture(scope="module")
def adapted(clinic, site, tmp_path_factory):
    out, before = tmp_path_factory.mktemp("adapted") / "out", digests(clinic[0])
    report = pdg_jax.adapt(clinic[0], site / "untidy.csv", out, sensitivity=0.9, to_label=5)
    assert digests(clinic[0]) == before
    return out, report


@pytest.fixture
def unwritten(monkeypatch, tmp_path):
    """`adapt` without its page's pictures and its graphs, which take most of the time: (site.json, the model)."""
    monkeypatch.setattr("pdg_jax.scoring.metrics.resamples_for", lambda images: 10)

    def adapt(workdir, data, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        with mock.patch.object(command, "write_bundle") as write, mock.patch.object(command, "site_sections"):
            report = pdg_jax.adapt(workdir, data, tmp_path / "out", **options)
        json.dumps(report, allow_nan=False)
        assert "## What it assumes" in write.call_args.args[2](True)
        return report, write.call_args.args[1]

    return adapt


def edited(site, tmp_path, edit):
    table = pd.read_csv(site / "site.csv", keep_default_na=False)
    edit(table.assign(path=[site / name for name in table["path"]])).to_csv(tmp_path / "edited.csv", index=False)
    return tmp_path / "edited.csv"


def test_continued_training_inherits_the_sensitivity_that_adapt_was_given(adapted, clinic):
    config = pdg_jax.load_config("custom", {"data.path": clinic[1], "model.pretrained": adapted[0]})
    settings = with_inherited(Experiment.parse(config)).settings
    assert (settings.data.positive, settings.train.sensitivity) == ("ill", adapted[1]["threshold"]["sensitivity"])
    assert settings.train.sensitivity > 0


def test_predict_and_both_graphs_give_the_adapted_answers(adapted, site, tmp_path):
    out, report = adapted
    assert json.loads((out / "site.json").read_text()) == json.loads(json.dumps(report))
    assert report["refit"]["kept"] == "head"
    found = pd.read_csv(pdg_jax.predict(out, site / "site.csv", tmp_path / "out.csv", groups=tmp_path / "groups.csv"))
    truth = np.where(found["path"].str.startswith("cross"), "ill", "healthy")
    unlabelled = pd.read_csv(site / "site.csv")["label"].isna()
    assert np.mean((found["prediction"] == truth)[unlabelled]) >= 0.9 > report["before"]["accuracy"]

    pixels = np.round(255 * pdg_jax.load_model(out).pixels([site / name for name in found["path"]])).astype(np.uint8)
    (served,) = onnxruntime.InferenceSession(out / "bundle/model.onnx").run(["probabilities"], {"images": pixels})
    exported = jax.export.deserialize(bytearray((out / "bundle/model.stablehlo").read_bytes())).call(pixels)
    for probabilities in (served, exported["probabilities"]):
        np.testing.assert_allclose(probabilities, found.filter(like="p_"), atol=1e-4)

    about = json.loads((out / "bundle/bundle.json").read_text())
    assert about["threshold"] == report["threshold"]["threshold"]
    judged = found["quality"].isna()
    assert (found["above_threshold"] == (found["p_ill"] >= about["threshold"]))[judged].all()
    sets = (found.filter(like="p_").to_numpy() >= about["set_thresholds"]) | ~judged.to_numpy()[:, None]
    assert found["prediction_set"].fillna("").tolist() == ["|".join(np.array(CLASSES)[row]) for row in sets]
    assert (found["set_size"] == sets.sum(1)).all()
    assert "prediction_set" not in pd.read_csv(tmp_path / "groups.csv")


def test_it_leaves_out_and_names_what_it_trained_on_and_what_it_cannot_read(adapted):
    out, report = adapted
    reasons = pd.DataFrame(report["left_out"]).set_index("path")["reason"]
    assert len(reasons) == 11
    assert set(reasons.drop("=torn.png")) <= {"trained the model", "validated the model"}
    assert (report["images"], report["labelled_images"], report["labelled_groups"]) == (80, 60, 30)
    assert "=torn.png" in (out / "report.html").read_text()
    assert "'=torn.png" in (out / "report/left-out.csv").read_text()


def test_the_card_says_what_was_fitted_and_names_no_file_or_patient(adapted, site):
    out, report = adapted
    assert "decision has a sensitivity of" in report["summary"][0] and " goes from " in report["summary"][1]
    card = (out / "bundle/README.md").read_text()
    for words in (
        "60 labelled images in 30 groups chose a refitted head",
        "90% sensitivity on 15 positive groups",
        "assumes",
    ):
        assert words in card
    content = b"".join(file.read_bytes() for file in (out / "bundle").rglob("*") if file.is_file())
    for private in (site, out, ROOT, "person-", "torn", "cross0", "data:image", "pytest-"):
        assert str(private).encode() not in content
    written = {"bundle", "patients.safetensors", "report", "report.html", "site.json", "to_label.csv"}
    assert {each.name for each in out.iterdir()} == written
    assert [each.stat().st_mode & 0o777 for each in (out, out / "to_label.csv")] == [0o700, 0o600]


def test_the_table_to_label_has_whole_groups_and_is_read_back(adapted, clinic, unwritten, tmp_path):
    table = pd.read_csv(adapted[0] / "to_label.csv")
    assert table["label"].isna().tolist() == [True] * 6 + [False] * 60
    assert set(table["group"].value_counts()) == {2}
    table["label"] = np.where(table["group"].str.contains("cross"), "Ill ", "healthy")
    table.to_csv(tmp_path / "filled.csv", sep=";", encoding="utf-8-sig", index=False)
    assert unwritten(clinic[0], tmp_path / "filled.csv")[0]["labelled_images"] == 66


def test_the_order_of_the_rows_does_not_change_the_result(adapted, clinic, site, unwritten, tmp_path):
    _, model = unwritten(clinic[0], edited(site, tmp_path, lambda table: table[::-1]), sensitivity=0.9)
    assert model.calibration.threshold == pytest.approx(adapted[1]["threshold"]["threshold"], rel=1e-2)
    np.testing.assert_allclose(model.params["head.bias"], pdg_jax.load_model(adapted[0]).params["head.bias"], atol=1e-2)


def test_without_labels_it_measures_the_shift_and_changes_nothing(clinic, site, unwritten, tmp_path):
    report, model = unwritten(clinic[0], edited(site, tmp_path, lambda table: table.drop(columns="label")))
    source = pdg_jax.load_model(clinic[0])
    assert all(np.array_equal(model.params[name], each) for name, each in source.params.items())
    assert model.calibration.fitted_numbers() == source.calibration.fitted_numbers()
    found, shift = pd.read_csv(pdg_jax.predict(clinic[0], site / "site.csv", tmp_path / "out.csv")), report["shift"]
    assert shift["unfamiliar"] == {"site": found["unfamiliar"].mean(), "source": clinic[2]["validation"]["unfamiliar"]}
    assert shift["predicted_shares"]["site"][1] == (found["prediction"] == "ill").mean()
    assert (
        shift["predicted_shares"]["source"][1]
        == (pd.read_csv(clinic[0] / "validation.csv")["prediction"] == "ill").mean()
    )
    assert shift["separability"]["site"] > 0.9
    assert "nothing here says how well the model does" in report["summary"][0]
    assert "fill in the 80 blank labels of to_label.csv" in report["summary"][-1]


def test_a_stated_prevalence_moves_the_probabilities_and_not_who_is_flagged(clinic, site, unwritten):
    files, source = sorted(site.glob("[cd]*.png")), pdg_jax.load_model(clinic[0])
    _, model = unwritten(clinic[0], site, prevalence="ill=0.1", overrides=NO_LABELS)
    at_source = pd.read_csv(clinic[0] / "validation.csv").filter(like="p_").mean().to_numpy()
    before, after = source.predict(files), model.predict(files)
    np.testing.assert_allclose(after, special.softmax(np.log(before * [0.9, 0.1] / at_source), axis=1), atol=1e-5)
    moved = special.logit(model.calibration.threshold) - special.logit(source.calibration.threshold)
    assert moved == pytest.approx(special.logit(0.1) - special.logit(at_source[1]))

    _, model = unwritten(clinic[0], site, prevalence="same", recentre=True, overrides=NO_LABELS)
    validation = [clinic[1].parent / path for path in pd.read_csv(clinic[0] / "validation.csv")["path"]]
    margins = [np.diff(np.log(each.predict(images))).mean() for each, images in ((model, files), (source, validation))]
    assert margins[0] == pytest.approx(margins[1], abs=0.02)


def test_too_few_positives_give_no_threshold_and_say_how_many_are_needed(clinic, site, unwritten):
    report, model = unwritten(clinic[0], site / "site.csv", sensitivity=0.95)
    assert model.calibration.threshold is None
    assert "it needs ill in 19 groups, and the labels have it in 15" in " ".join(report["summary"])


def test_an_adapted_bundle_knows_what_fitted_it_and_says_what_it_cannot_check(adapted, site, unwritten, tmp_path):
    with pytest.raises(pdg_jax.UserError, match=r"Too few labels: 0 image"):
        unwritten(adapted[0], site / "site.csv")
    everything = edited(site, tmp_path, lambda table: table.assign(label=["ill"] * 40 + ["healthy"] * 40))
    report, _ = unwritten(adapted[0], everything)
    assert [each["reason"] for each in report["left_out"]] == ["already fitted the model"] * 60
    assert (report["threshold"]["sensitivity"], report["labelled_images"]) == (0.9, 20)
    assert report["shift"]["separability"] is None
    assert NO_PATIENTS not in " ".join(report["summary"])
    handed_over = shutil.copytree(adapted[0] / "bundle", tmp_path / "elsewhere/bundle")
    assert NO_PATIENTS in " ".join(unwritten(handed_over, everything)[0]["summary"])
    assert unwritten(adapted[0], site, overrides=NO_LABELS)[1].calibration.set_thresholds is None


def test_copies_and_patients_that_trained_are_left_out_and_a_bundle_knows_the_copies(
    clinic, site, adapted, unwritten, tmp_path
):
    known = pd.read_csv(clinic[1]).query("domain == 'grain'")
    Image.open(clinic[1].parent / known["path"].iloc[0]).save(tmp_path / "copy.bmp")
    picture(tmp_path / "new.png")
    for name in ("one.png", "other.png"):
        picture(tmp_path / name, 1)
    more = [("copy.bmp", "ill", "a"), ("new.png", "ill", known["group"].iloc[5])]
    more += [("one.png", "ill", "b"), ("other.png", "healthy", "c")]
    table = edited(site, tmp_path, lambda table: pd.concat([table, pd.DataFrame(more, columns=table.columns)]))
    report, _ = unwritten(clinic[0], table)
    reasons = {each["path"]: each["reason"] for each in report["left_out"]}
    assert reasons.keys() == {"copy.bmp", "new.png", "one.png", "other.png"}
    assert "near copy" in reasons["copy.bmp"] and "patient" in reasons["new.png"] and "twice" in reasons["one.png"]
    assert report["labelled_images"] == 60

    report, _ = unwritten(adapted[0], table, overrides={"data.label_column": ""})
    assert {"copy.bmp", "new.png"} <= {each["path"] for each in report["left_out"]}
    assert not any("group" in name for name in read_tensors(adapted[0] / "bundle/seen.safetensors"))


def test_near_copies_at_the_site_count_as_one_group(clinic, site, unwritten, tmp_path):
    Image.open(site / "cross0.png").save(tmp_path / "copy.bmp")
    copy = pd.DataFrame({"path": ["copy.bmp"], "label": "ill", "group": "another"})
    report, _ = unwritten(clinic[0], edited(site, tmp_path, lambda table: pd.concat([table, copy])))
    assert (report["labelled_images"], report["labelled_groups"]) == (61, 30)


def test_the_sites_test_split_is_scored_and_not_fitted(clinic, site, unwritten, tmp_path):
    def split(table):
        return table.assign(split=np.where(table.index % 40 < 7, "test", "train"))

    report, model = unwritten(clinic[0], edited(site, tmp_path, split))
    assert (report["labelled_images"], report["test"]["after"]["n"], len(report["left_out"])) == (46, 12, 2)
    files = [site / f"{shape}{index}.png" for shape in ("disc", "cross") for index in range(6)]
    assert report["test"]["after"]["accuracy"] == np.mean(model.predict(files).argmax(1) == np.arange(12) // 6)
    only_test = edited(site, tmp_path, lambda table: table.assign(split="test"))
    with pytest.raises(pdg_jax.UserError, match="split_column=''"):
        unwritten(clinic[0], only_test)
    assert unwritten(clinic[0], only_test, overrides={"data.split_column": ""})[0]["labelled_images"] == 60


def test_a_verdict_comes_first_and_travels_with_the_bundle(clinic, tmp_path, unwritten, caplog, monkeypatch):
    monkeypatch.setattr("pdg_jax.reporting.site_page._mistakes", lambda *_: ())
    monkeypatch.setattr("pdg_jax.scoring.metrics.resamples_for", lambda images: 200)
    for index in range(80):
        picture(tmp_path / f"noise/{CLASSES[index % 2]}/{index}.png", index)
    picture(tmp_path / "later/0.png", 80)
    out = tmp_path / "unfit"
    assert pdg_jax.adapt(clinic[0], tmp_path / "noise", out)["summary"][0].startswith("Do not use this model here")
    assert (out / "bundle/README.md").read_text().startswith("# Model card\n\n**Do not use this model here")
    caplog.clear()
    pdg_jax.load_model(out)
    assert "Do not use this model here" in caplog.text
    assert unwritten(out, tmp_path / "later")[0]["summary"][0].startswith("Do not use this model here")


def test_an_older_models_guess_is_no_positive_class(clinic):
    trained = pdg_jax.load_model(clinic[0])
    assert known_positive("", trained, ModelTask(positive="ill")) == (1,)
    assert known_positive("", trained, ModelTask()) == ()


@pytest.mark.parametrize("folder", ["sweep/pldg--b--seed0", "bundle"])
def test_sensitivity_needs_the_name_of_a_class_that_an_older_model_guessed(folder, unwritten, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", tmp_path / "1"))
    with pytest.raises(pdg_jax.UserError, match=r"none was named\. Add --config\.data\.positive"):
        unwritten(folder, "labels.csv", sensitivity=0.9)


def test_another_positive_class_takes_nothing_from_the_old_one(clinic, site, unwritten):
    report, model = unwritten(clinic[0], site / "site.csv", sensitivity=0.95, overrides={"data.positive": "Healthy"})
    assert model.calibration.positive == (0,)
    assert "sensitivity" not in report["source"]["validation"] | report["before"]
    assert "--config.data.positive=Healthy" in report["summary"][-1]


def test_large_groups_are_drawn_until_there_are_enough(clinic, site, unwritten, tmp_path):
    table = edited(site, tmp_path, lambda table: table.assign(label="", group=table.index // 5))
    assert unwritten(clinic[0], table, to_label=5)[0]["to_label"] == 50


@pytest.mark.parametrize("folder", ["sweep/pldg--b--seed0", "bundle"])
def test_what_the_first_release_stored_adapts(folder, unwritten, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/1", tmp_path / "1"))
    report, _ = unwritten(folder, "labels.csv", overrides={"data.label_column": ""})
    assert report["calibration"]["threshold"] is None
    table = pd.read_csv("labels.csv")
    assert report["images"] == (len(table) if folder == "bundle" else (table["domain"] == "b").sum())


def test_a_site_prompt_lowers_the_loss_and_ships(clinic, site, tmp_path, monkeypatch):
    choose, learn, falls = fitting.choose, fitting.PromptLearner.learn, []

    def watched(learner, positions):
        model = learn(learner, positions)
        refit, labels = fitting.fit_refit("temperature", learner.unfitted, positions), learner.images.labels[positions]
        embedded = (learner.unfitted, learner.embed(model))
        logits = (special.log_softmax(refit.logits(each, positions), axis=1) for each in embedded)
        falls.append(np.subtract(*(-each[np.arange(len(labels)), labels].mean() for each in logits)))
        return model

    def only_prompt(choice, tables):
        return choice._replace(weights=dict.fromkeys(tables, 0.0) | {"prompt": 1.0}, held_out=tables["prompt"].logits)

    monkeypatch.setattr(fitting.PromptLearner, "learn", watched)
    monkeypatch.setattr(fitting, "choose", lambda tables, *given: only_prompt(choose(tables, *given), tables))
    monkeypatch.setattr(fitting, "FEW_FOLDS", 2)
    monkeypatch.setattr("pdg_jax.reporting.site_page._mistakes", lambda *_: ())
    assert (
        main(["adapt", f"--workdir={clinic[0]}", f"--data={site}/site.csv", f"--out={tmp_path}/out", "--site-prompt"])
        == 0
    )
    assert len(falls) == 3 and min(falls) > 0
    model, files = pdg_jax.load_model(tmp_path / "out"), sorted(site.glob("[cd]*.png"))
    assert {name.partition(".")[0] for name in model.params} == {"backbone", "head", "site_prompt"}
    assert np.mean(model.predict(files).argmax(1) == [file.name.startswith("cross") for file in files]) >= 0.9
    pixels = np.round(255 * model.pixels(files)).astype(np.uint8)
    (served,) = onnxruntime.InferenceSession(tmp_path / "out/bundle/model.onnx").run(None, {"images": pixels})
    np.testing.assert_allclose(served, model.predict(files), atol=1e-4)
    assert model.heat_maps(files[:1]).shape[0] == 1


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda table: table.replace("healthy", ""), {}, "are of one class, ill"),
        (lambda table: table[::10], {}, r"Too few labels: 6 image\(s\) in 6 group"),
        (lambda table: table.assign(group="one"), {}, "in 1 group"),
        (lambda table: table.replace("ill", "sick"), {}, "does not know: sick. It knows healthy, ill"),
        (lambda table: table.assign(path=[f"{each}x" for each in table["path"]]), {}, "name no file"),
        (lambda table: table.assign(label=""), {"sensitivity": 0.9}, "needs labelled images"),
        (lambda table: table, {"sensitivity": 90}, "a fraction between 0 and 1"),
        (lambda table: table, {"prevalence": "ill=0.2"}, "for a site with no labels"),
        (lambda table: table, {"prevalence": "ill=20"}, "add up to 1"),
        (lambda table: table, {"recentre": True}, "Add --prevalence"),
        (lambda table: table, {"overrides": {"data.label_column": "grade"}}, "Unknown column 'grade'"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(clinic, site, tmp_path, edit, options, message):
    with pytest.raises(pdg_jax.UserError, match=message):
        pdg_jax.adapt(clinic[0], edited(site, tmp_path, edit), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_nothing_new_a_used_folder_and_a_folder_inside_the_data_are_refused(clinic, site, adapted, tmp_path):
    for data, out, keys, message in (
        (clinic[1], tmp_path / "out", {"data.target": "ink"}, "No image is both readable and new"),
        (site, adapted[0], {}, "already exists"),
        (site, site / "out", {}, "lies inside"),
    ):
        with pytest.raises(pdg_jax.UserError, match=message):
            pdg_jax.adapt(clinic[0], data, out, overrides=keys)
    assert not (tmp_path / "out").exists()


def test_a_folder_has_labels_only_if_it_names_a_class(tmp_path):
    for name in (
        "flat/a.png",
        "people/17/a.png",
        "tree/Ill/a.png",
        "tree/healthy/a.png",
        "typo/ill/a.png",
        "typo/helthy/a.png",
    ):
        picture(tmp_path / name)
    read = {
        name: lambda name=name: read_partly_labelled(DataConfig(str(tmp_path / name)), CLASSES, {})
        for name in ("flat", "people", "tree", "typo")
    }
    assert [read[name]().rows["label"].tolist() for name in ("flat", "people", "tree")] == [
        [""],
        [""],
        ["ill", "healthy"],
    ]
    assert [len(read[name]().findings) for name in ("flat", "people")] == [0, 1]
    with pytest.raises(pdg_jax.UserError, match="does not know: helthy"):
        read["typo"]()


@pytest.mark.parametrize(
    ("text", "labels", "remarks"),
    [
        ("file,dx,patient\n0.png,MEL,a\n1.png,,a\n2.png,healthy,b\n3.png,unsure,b", ["ill", "", "healthy"], 1),
        ("path,label,group\n0.png,ill,a\n1.png,,a\n2.png,healthy,b", ["ill", "", "healthy"], 0),
        ("file,MEL,NV,patient\n0.png,1,0,a\n1.png,,,a\n2.png,0,1,b", ["ill", "", "healthy"], 0),
        ("path,finding,group\n0.png,ill,a\n1.png,,a\n2.png,healthy,b", ["", "", ""], 1),
    ],
)
def test_a_runs_headings_and_label_map_are_used_where_they_fit_and_a_blank_stays_blank(tmp_path, text, labels, remarks):
    for index in range(4):
        picture(tmp_path / f"{index}.png", index)
    (tmp_path / "site.csv").write_text(text)
    headings = {"path_column": "file", "label_column": "dx", "group_column": "patient", "domain_column": "hospital"}
    run = headings | {"label_map": ["MEL=ill", "NV=healthy", "=healthy", "unsure="]}
    manifest = read_partly_labelled(DataConfig(str(tmp_path / "site.csv")), CLASSES, run)
    assert (manifest.rows["label"].tolist(), manifest.rows["group"].tolist()) == (labels, list("aab"))
    assert len(manifest.findings) == remarks


def test_labels_that_could_mean_two_things_are_refused(tmp_path):
    def read(text, classes, **run):
        (tmp_path / "site.csv").write_text(text)
        return read_partly_labelled(DataConfig(str(tmp_path / "site.csv")), classes, run).rows["label"].tolist()

    for index in range(2):
        picture(tmp_path / f"{index}.png", index)
    referable = ["0=0", "1=0", "2=1"]
    assert read("path,label\n0.png,1\n1.png,2", ("0", "1"), label_map=referable) == ["0", "1"]
    with pytest.raises(pdg_jax.UserError, match=r"label_map=0=0,1=1 or --config\.data\.label_map=0=0,1=0,2=1"):
        read("path,label\n0.png,1\n1.png,0", ("0", "1"), label_map=referable)
    with pytest.raises(pdg_jax.UserError, match="do not have a 1 in exactly one"):
        read("path,MEL\n0.png,1\n1.png,0", CLASSES, label_map=["MEL=ill", "=healthy"])
    assert read("path,label\n0.png,'+ve\n1.png,-ve", ("+ve", "-ve")) == ["+ve", "-ve"]


def test_a_label_is_mapped_once_on_its_way_through_the_table_to_label(tmp_path):
    classes, task = ("0", "1"), {"label_map": ["0=0", "1=0", "2=1"]}
    files = [str(picture(tmp_path / f"{index}.png", index)) for index in range(4)]
    rows = pd.DataFrame({"file": files, "label": ["1", "0", "", ""], "group": ""})
    images = PredictionTable.of_logits(np.zeros((4, 2)), LabelSpace(classes), rows=rows)
    site = Site(images, mock.Mock(files=np.arange(4, dtype=np.uint64)))
    table = table_to_label(site, 2, renamed_classes(classes, parse_map(task["label_map"])))
    assert table["label"].tolist() == ["", "", "class 1", "0"]

    def read(filled, task, label_map=()):
        table.assign(label=[*filled, "class 1", "0"]).to_csv(tmp_path / "site.csv", index=False)
        config = DataConfig(str(tmp_path / "site.csv"), label_map=label_map)
        return "".join(read_partly_labelled(config, classes, task).rows["label"])

    assert read("12", task) == read("12", {}, tuple(task["label_map"])) == read("01", task, ("0=0", "1=1")) == "0110"
    assert read("00", task) == read("00", {}) == "0010"
    for each in (task, {}):
        with pytest.raises(pdg_jax.UserError, match="Say which"):
            read("01", each)


def test_a_task_gives_new_data_only_the_keys_that_fit(tmp_path):
    picture(tmp_path / "7_left.png")
    task = {"label_column": "dx", "group_column": "lesion", "group_pattern": r"(\d+)_", "label_map": ["MEL=ill"]}
    (tmp_path / "a.csv").write_text("path,dx\n7_left.png,MEL")
    (tmp_path / "b.csv").write_text("path,label,lesion\n7_left.png,other,1")
    first, second = (with_task(DataConfig(str(tmp_path / name)), CLASSES, task) for name in ("a.csv", "b.csv"))
    assert first == DataConfig(first.path, label_column="dx", group_pattern=r"(\d+)_", label_map=("mel=ill",))
    assert second == DataConfig(second.path, group_column="lesion")


def test_unlabelled_images_are_drawn_by_patient(tmp_path):
    for index in range(24):
        picture(tmp_path / f"folders/{'abcdefghijkl'[index // 2]}/{index}.png", index)
        picture(tmp_path / f"names/{index // 2}_{index % 2}.png", index)
    for name, task in (("folders", {}), ("names", {"group_pattern": r"^(\d+)_"})):
        rows = read_partly_labelled(DataConfig(str(tmp_path / name)), CLASSES, task).rows
        assert rows["group"].value_counts().tolist() == [2] * 12


def test_a_column_of_classes_under_another_heading_is_asked_about(clinic, site, unwritten, tmp_path):
    with pytest.raises(pdg_jax.UserError, match=r"If 'finding' has the labels, set data\.label_column"):
        unwritten(clinic[0], edited(site, tmp_path, lambda table: table.rename(columns={"label": "finding"})))


def test_ignoring_a_trees_labels_keeps_its_domains():
    config = DataConfig(str(shapes_folder("shapes:10")), label_column="")
    rows = read_partly_labelled(config, ("cross", "disc"), {}).rows
    assert (set(rows["label"]), rows["domain"].nunique()) == ({""}, 4)


def test_the_next_command_keeps_the_keys_that_the_table_to_label_needs(clinic, site, unwritten):
    keys = {"data.frame": 0, "data.split_column": "", "data.label_column": "", "data.path_column": "path"}
    report, _ = unwritten(clinic[0], site / "site.csv", overrides=keys)
    assert re.findall(r"--config\.\S+", " ".join(report["summary"])) == [
        "--config.data.frame=0",
        "--config.data.split_column=",
    ]
