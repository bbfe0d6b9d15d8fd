"""What each release stored must open, whole, in every later one. The folders under `stored/` never change.

These tests use public names only, so that they hold still while the package's modules move.
"""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file

import pdg_jax
from pdg_jax.main import main
from tests.families import write_timm_folder
from tests.scans import scan

STORED = Path(__file__).parent / "stored"
OF_VERSION_1 = ("1/images", "1/labels.csv", "1/weights")


@dataclass(frozen=True)
class Case:
    """One config's stored folders, and what its release answered for `table`. A field is None if none was stored."""

    name: str
    folder: str
    # What is copied in beside the folder's own files, from under `stored/`.
    shared: tuple[str, ...] = ()
    table: str = "labels.csv"
    run: str | None = None
    answers: str | None = None
    group_answers: str | None = None
    # What `evaluate` gave, where that is not the run's results.json.
    scores: str | None = None
    bundle: str | None = None
    # Where the bundle's answers are not the run's.
    bundle_answers: str | None = None
    # The same config as `run`, stopped midway, and the command line that began both.
    stopped: str | None = None
    command: str | None = None
    sweep: str | None = None
    sweep_command: str | None = None

    @property
    def own_predict(self):
        """The methods that these cases give as files have a `predict`, which a bundle cannot run."""
        return ".py:" in (self.command or "")


def recorded(folder):
    """The cases that a folder lists in its cases.json."""
    listed = json.loads((STORED / folder / "cases.json").read_text())
    return [Case(f"{folder}-{name}", folder, **fields) for name, fields in listed.items()]


def demo(method, keys):
    common = "data.path=labels.csv data.target=b data.augmentation=none train.steps=4 train.log_every=1"
    flags = (f"--config.{each}" for each in f"{common} train.eval_every=2 {keys}".split())
    return " ".join([f"--config demo:{method}", *flags])


PLDG = "model.pretrained=weights model.image_size=8 train.batch_size=4 optim.warmup_steps=1 method.prompt_length=2"
# The recommended recipe now sets `method.gate`, which these runs predate.
FIRST = demo("pldg", f"{PLDG} method.clusters=2 method.cluster_epochs=0,1 method.gate=True")
SECOND = demo(
    "pldg",
    f"{PLDG} method.clusters=2 data.classes=y,x data.positive=x train.average=moving train.average_from=1 "
    "optim.name=sgd optim.lr=0.05 optim.head_lr=0.05 method.cluster_epochs=0",
)
THIRD = demo("sd", "model.pretrained=resnet model.image_size=12 train.batch_size=2 optim.warmup_steps=0")
USUAL = {"answers": "answers.csv", "bundle": "bundle", "stopped": "broken"}
CASES = [
    Case(
        "1",
        "1",
        run="sweep/pldg--b--seed0",
        command=FIRST,
        sweep="sweep",
        sweep_command=f"sweep --workdir sweep {FIRST.replace(' --config.method.gate=True', '')}",
        **USUAL,
    ),
    Case("2", "2", OF_VERSION_1, run="run", command=SECOND, **USUAL),
    Case(
        "3",
        "3",
        OF_VERSION_1,
        run="sweep/sd--b--seed0",
        command=THIRD,
        sweep="sweep",
        sweep_command=f"sweep --workdir sweep {THIRD}",
        **USUAL | {"answers": "sweep-answers.csv", "bundle_answers": "answers.csv"},
    ),
    *recorded("3b"),
    *recorded("4"),
    *recorded("5"),
]
BY_NAME = {case.name: case for case in CASES}
# Version 1's stopped run, after version 3 resumed it for a step and wrote its own version on the unconverted record.
STAMPED = Case("1-stamped-3", "1", ("3b/stamped",), run=BY_NAME["1"].run, stopped="stamped", command=FIRST)


def cases(field, slow=(), among=CASES):
    """The cases that have this field. Those named in `slow` are left out of `make test`."""
    marked = [
        pytest.param(case, id=case.name, marks=[pytest.mark.slow] if case.name in slow else [])
        for case in among
        if getattr(case, field)
    ]
    return pytest.mark.parametrize("case", marked, indirect=True)


def only(*names):
    return cases("name", among=[BY_NAME[name] for name in names])


@pytest.fixture
def case(request, tmp_path, monkeypatch):
    """Works in a copy of the case's files."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param.folder, tmp_path / "stored"))
    for source in (STORED / name for name in request.param.shared):
        (shutil.copytree if source.is_dir() else shutil.copy)(source, source.name)
    # `main` takes over the package's log.
    monkeypatch.setattr(logging.getLogger("pdg_jax"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("pdg_jax"), "propagate", True)
    return request.param


@pytest.fixture(scope="module")
def version_of_new_runs(tmp_path_factory):
    run = tmp_path_factory.mktemp("new") / "run"
    keys = {"data.path": "synthetic:shapes:5", "model.pretrained": STORED / "1/weights", "model.image_size": 8}
    pdg_jax.train(pdg_jax.load_config("demo:probe", keys), run)
    return read(run / "config.json")["format_version"]


def read(file):
    return json.loads(Path(file).read_text())


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def assert_same_table(found, stored):
    pd.testing.assert_frame_equal(pd.read_csv(found), pd.read_csv(stored), atol=1e-4, rtol=1e-2)


def assert_same_scores(found, stored):
    assert found["selected_step"] == stored["selected_step"]
    for part in ("targets", "targets_by_group"):
        assert list(found[part]) == list(stored[part])
        for domain, scores in stored[part].items():
            # Version 1 also gave a kappa to classes that have no order.
            numbers = {name: each for name, each in scores.items() if isinstance(each, int | float) and name != "kappa"}
            assert {name: found[part][domain][name] for name in numbers} == pytest.approx(numbers, rel=1e-3, abs=1e-4)


def under_runs(folder):
    """Moves a run to where `train` puts one that is given no folder, with the absolute data.path that it records."""
    record = read(f"{folder}/config.json")
    for config in (record, record["requested"]):
        config["data"]["path"] = str(Path(config["data"]["path"]).absolute())
    Path(folder, "config.json").write_text(json.dumps(record))
    Path("runs").mkdir()
    return Path(folder).rename(f"runs/{record['method']['name'].rpartition(':')[2].lower()}-0123abcd")


def new_site(classes):
    """A table of 40 images that no stored model has seen."""
    rng = np.random.default_rng(0)
    Path("site").mkdir()
    rows = [(f"site/{index}.png", classes[index % 2]) for index in range(40)]
    for path, _ in rows:
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
    pd.DataFrame(rows, columns=["path", "label"]).to_csv("site.csv", index=False)
    return "site.csv"


@cases("run")
def test_a_run_gives_the_answers_that_it_gave(case):
    groups = case.group_answers and "groups.csv"
    assert_same_table(pdg_jax.predict(case.run, case.table, "now.csv", groups=groups), case.answers)
    if groups:
        assert_same_table(groups, case.group_answers)


@cases("bundle")
def test_a_bundle_gives_the_answers_that_it_gave(case):
    assert_same_table(pdg_jax.predict(case.bundle, case.table, "now.csv"), case.bundle_answers or case.answers)


@cases("run")
def test_a_run_gets_the_scores_that_it_got(case):
    assert_same_scores(pdg_jax.evaluate(case.run), read(case.scores or f"{case.run}/results.json"))


@pytest.mark.parametrize("analyses", [False, pytest.param(True, marks=pytest.mark.slow)])
@cases("run")
def test_a_run_is_reported_with_its_score(case, analyses):
    results = read(f"{case.run}/results.json")
    (scores,) = results["targets"].values()
    decided = results["calibration"].get("decision")
    words = f"ROC-AUC is {100 * scores['auc']:.1f}" if decided else f"accuracy is {scores['accuracy']:.1%}"
    assert words in pdg_jax.report(case.run, analyses=analyses).read_text()


@cases("run")
def test_a_run_is_exported_to_a_bundle_that_gives_its_answers(case):
    assert_same_table(pdg_jax.predict(pdg_jax.export(case.run, "exported"), case.table, "now.csv"), case.answers)


def assert_adapts(folder):
    classes = list(pdg_jax.load_model(folder).classes)
    site = pdg_jax.adapt(folder, new_site(classes), "at-site")
    assert site["summary"] == read("at-site/site.json")["summary"]
    answers = pd.read_csv(pdg_jax.predict("at-site", "site.csv", "now.csv"))
    np.testing.assert_allclose(answers[[f"p_{name}" for name in classes]].sum(axis=1), np.ones(40), rtol=1e-5)


@cases("run", slow=("1", "3"))
def test_a_run_is_adapted_to_a_new_site(case):
    assert_adapts(case.run)


@cases("bundle", slow=("2", "3b-gated"))
def test_a_bundle_is_adapted_to_a_new_site(case):
    if not case.own_predict:
        assert_adapts(case.bundle)
        return
    with pytest.raises(pdg_jax.UserError, match="Adapt the run that it was exported from"):
        pdg_jax.adapt(case.bundle, case.table, "at-site")


def assert_resumed(run, case):
    np.testing.assert_allclose(losses(run), losses(case.run), rtol=1e-3)
    assert_same_scores(read(f"{run}/results.json"), read(f"{case.run}/results.json"))


@cases("stopped", slow=("1", "3b-gated", "3b-own", "1-stamped-3"), among=[*CASES, STAMPED])
def test_a_stopped_run_resumes_by_its_recorded_config(case):
    pdg_jax.train(read(f"{case.stopped}/config.json")["requested"], case.stopped)
    assert_resumed(case.stopped, case)


@cases("stopped", slow=("2", "3"), among=[*CASES, STAMPED])
def test_the_command_that_began_a_stopped_run_finds_it_and_resumes_it(case, version_of_new_runs, capsys):
    run = under_runs(case.stopped)
    assert main(case.command.split()) == 0
    assert list(Path("runs").iterdir()) == [run]
    assert_resumed(run, case)
    assert ("began before method.gate existed, and stays without" in capsys.readouterr().err) == (case.folder == "1")
    if case.folder == "1":
        assert read(run / "config.json")["format_version"] == version_of_new_runs


@cases("run")
def test_the_command_that_began_a_finished_run_leaves_its_results(case):
    results = read(f"{case.run}/results.json")
    assert main([*case.command.split(), "--workdir", case.run]) == 0
    assert read(f"{case.run}/results.json") == results


@only("5-run")
def test_a_cross_validation_of_several_labels_gives_the_answers_that_it_gave(case):
    for model in ("folds", "ensemble"):
        assert_same_table(pdg_jax.predict(model, case.table, "now.csv"), "expected/folds.csv")
    assert_same_scores(pdg_jax.evaluate("folds"), read("folds/ensemble/results.json"))
    assert "ensemble of 2 folds" in pdg_jax.report("folds", analyses=False).read_text()


@cases("sweep")
def test_a_sweep_is_reported(case):
    page = pdg_jax.report(case.sweep, analyses=False).read_text()
    assert "1 of 1 runs have finished" in page
    assert Path(case.run).name in page


@cases("sweep")
def test_the_command_that_began_a_finished_sweep_has_nothing_left_to_run(case, capsys):
    assert main(case.sweep_command.split()) == 0
    assert "1 of the sweep's 1 runs have finished" in capsys.readouterr().err
    assert [each["folder"] for each in read(f"{case.sweep}/sweep.json")["runs"]] == [Path(case.run).name]


@pytest.mark.slow
@cases("sweep")
def test_a_sweep_resumes_its_stopped_run_and_takes_another_seed(case):
    finished = Path(case.run).rename("finished")
    Path(case.stopped).rename(case.run)
    assert main([*case.sweep_command.split(), "--seeds", "0,1"]) == 0
    np.testing.assert_allclose(losses(case.run), losses(finished), rtol=1e-3)
    assert "2 of 2 runs have finished" in pdg_jax.report(case.sweep, analyses=False).read_text()


@only("1")
def test_a_sweep_from_before_the_gate_stays_without(case, capsys):
    """Its config now asks for a gate, as those of the recommended recipe do."""
    Path("gated.py").write_text(
        "import pdg_jax\n\ndef get_config(method):\n"
        "    return pdg_jax.load_config(f'demo:{method}', {'method.gate': True} if method == 'pldg' else {})\n"
    )
    assert main(case.sweep_command.replace("demo:pldg", "gated.py:pldg").split()) == 0
    assert "new runs too get method.gate=False" in capsys.readouterr().err
    assert read("sweep/sweep.json")["configs"]["pldg"]["method.gate"] is False


@pytest.mark.parametrize("folder", ["sweep/pldg--b--seed0", "bundle"])
@only("1")
def test_version_1_warns_of_images_that_it_decoded_differently(case, folder, caplog):
    Path("scans").mkdir()
    for name, slope in (("same", 1), ("negative", -1)):
        tags = {"RescaleSlope": slope, "RescaleIntercept": 0, "WindowCenter": 0, "WindowWidth": 40}
        Path(f"scans/{name}.dcm").write_bytes(scan(np.arange(16).reshape(4, 4), **tags))
    assert pd.read_csv(pdg_jax.predict(folder, "scans", "now.csv"))["prediction"].count() == 2
    assert f"decoded 1 of these images differently: {Path.cwd()}/scans/negative.dcm." in caplog.text


@pytest.mark.parametrize("folder", ["1/weights", "3/eva02", "3/resnet", "3b/weights"])
def test_converted_weights_open_whole(folder, tmp_path):
    pdg_jax.convert(STORED / folder, tmp_path / "again")
    stored, again = read(STORED / folder / "backbone.json"), read(tmp_path / "again/backbone.json")
    assert (again["architecture"], again["fingerprint"]) == (stored["architecture"], stored["fingerprint"])
    tensors, expected = (load_file(each / "backbone.safetensors") for each in (tmp_path / "again", STORED / folder))
    np.testing.assert_equal(tensors, expected)


def test_converted_weights_are_read_as_the_family_that_they_were_made_from(tmp_path):
    folders = (STORED / "3/eva02", write_timm_folder("eva02", tmp_path))
    stored, today = (pdg_jax.convert(each, tmp_path / f"again-{index}") for index, each in enumerate(folders))
    assert read(stored / "backbone.json")["architecture"] == read(today / "backbone.json")["architecture"]


@pytest.mark.parametrize(
    ("file", "opening"),
    [
        ("broken/config.json", lambda: pdg_jax.evaluate("broken")),
        ("bundle/bundle.json", lambda: pdg_jax.predict("bundle", "labels.csv", "now.csv")),
        ("weights/backbone.json", lambda: pdg_jax.create_model("erm", "weights", classes=2)),
        ("sweep/sweep.json", lambda: pdg_jax.report("sweep")),
    ],
)
@only("1")
def test_a_newer_version_is_refused(case, file, opening):
    Path(file).write_text(json.dumps(read(file) | {"format_version": 99}))
    with pytest.raises(pdg_jax.UserError, match=r"format version 99.*Upgrade"):
        opening()
