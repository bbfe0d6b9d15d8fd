import logging
import shutil
import subprocess
import time

import pandas as pd
import pytest

import pdg_jax
from pdg_jax.main import main
from pdg_jax.methods import METHODS
from pdg_jax.reporting.comparison import Comparison
from pdg_jax.runs.experiment import Experiment
from pdg_jax.store.run_folder import read_metrics
from pdg_jax.sweeps import launch, plan
from pdg_jax.sweeps.resuming import Begun
from pdg_jax.sweeps.studies import STUDIES
from tests.support import ROOT, command, flags, random_weights, record_of, shapes_copy, tiny_config, tiny_keys

pytestmark = pytest.mark.usefixtures("quick_runs")


def test_a_killed_sweep_resumes_survives_a_failure_and_reports_it(tmp_path, capsys, monkeypatch):
    keys = {"train.steps": 300, "train.eval_every": 300, "train.batch_size": 3}
    arguments = ["sweep", "--config", "demo", "--workdir", tmp_path, "--methods", "erm,coral", *flags(keys)]
    run, output = tmp_path / "erm--poster--seed0", tmp_path / "logs/erm--poster--seed0.log"
    with subprocess.Popen(command(*arguments)) as process:
        while not read_metrics(run) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    monkeypatch.setattr(logging.getLogger("pdg_jax"), "handlers", [])
    assert main(list(map(str, arguments))) == 1
    assert "coral--poster--seed0: train.batch_size=3 is too small" in capsys.readouterr().err
    assert "Resuming after step" in output.read_text()
    assert [line["step"] for line in read_metrics(run)] == list(range(1, 301))

    log = output.read_text()
    assert pdg_jax.sweep("demo:erm", tmp_path, overrides=tiny_keys(keys)) == [run]
    assert output.read_text() == log
    pdg_jax.report(tmp_path, analyses=False)
    assert pd.read_csv(tmp_path / "report/targets.csv")["poster"][1] == "missing"
    assert "is too small" in (tmp_path / "report/missing.csv").read_text()


def test_missing_weights_are_refused_before_any_image_is_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr("pdg_jax.sweeps.resuming.new_dataset", lambda _: pytest.fail("Images were prepared."))
    with pytest.raises(pdg_jax.UserError, match=r"absent\.pth does not exist"):
        pdg_jax.sweep("demo:erm", tmp_path, overrides=tiny_keys({"model.pretrained": "absent.pth"}))


def test_submitit_carries_out_the_array(tmp_path):
    slurm = {"cluster": "local", "gpus_per_node": 0}
    (run,) = pdg_jax.sweep("demo:erm", tmp_path, launcher="slurm", slurm=slurm, overrides=tiny_keys())
    assert len(read_metrics(run)) == 12


def test_a_sweep_is_not_widened_with_other_settings_or_data_but_follows_data_that_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "carry_out", lambda task, *_: pdg_jax.train(task.config, task.folder))
    folder, data = tmp_path / "sweep", shapes_copy(tmp_path)

    def sweep(keys=None, **options):
        return pdg_jax.sweep("demo:erm", folder, overrides=tiny_keys({"data.path": data} | (keys or {})), **options)

    (run,) = sweep()
    for keys, options in [({"optim.lr": 0.5}, {"methods": ["coral"]}), ({"method.sampling": "pooled"}, {"seeds": [1]})]:
        with pytest.raises(pdg_jax.UserError, match=f"would mix(.|\n)*{next(iter(keys))} was"):
            sweep(keys, **options)
    with pytest.raises(pdg_jax.UserError, match="is a sweep's folder"):
        pdg_jax.train(tiny_config(), folder)

    weights = random_weights()
    weights.save(tmp_path / "moved weights")
    sweep({"model.pretrained": tmp_path / "moved weights"})
    weights.params["class_token"] += 1
    weights.save(tmp_path / "moved weights")
    with pytest.raises(pdg_jax.UserError, match=r"weights at model\.pretrained have changed"):
        sweep({"model.pretrained": tmp_path / "moved weights"}, seeds=[1])

    data = data.rename(tmp_path / "moved")
    sweep()
    assert pdg_jax.evaluate(run)["targets"]["poster"]["n"] == 40
    next(data.glob("ink/*/*")).unlink()
    with pytest.raises(pdg_jax.UserError, match="have changed"):
        sweep(seeds=[1])


def test_erm_with_keys_of_its_own_joins_a_sweep_that_has_no_erm(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "carry_out", lambda task, *_: pdg_jax.train(task.config, task.folder))
    pdg_jax.sweep("demo:probe", tmp_path, overrides=tiny_keys())
    (run,) = pdg_jax.sweep("demo:erm", tmp_path, overrides=tiny_keys({"method.sampling": "pooled"}))
    assert len(read_metrics(run)) == 12


def test_a_sweeps_parent_never_starts_jax_and_so_takes_no_gpu_memory(tmp_path, monkeypatch):
    def refuse():
        raise AssertionError("JAX was started.")

    monkeypatch.setattr(launch, "carry_out", lambda *_: None)
    keys = tiny_keys()
    monkeypatch.setattr("jax._src.xla_bridge.backends", refuse)
    monkeypatch.setattr("jax._src.xla_bridge.get_backend", lambda *_: refuse())
    with pytest.raises(pdg_jax.UserError, match=r"2 run\(s\) did not finish"):
        pdg_jax.sweep("demo", tmp_path, methods=["pldg", "fishr"], overrides=keys)


@pytest.fixture
def launched(monkeypatch):
    """What a sweep would run: (task, GPU)."""
    tasks = []

    def record(task, gpu, running):
        tasks.append((task, gpu))
        time.sleep(0.01)

    def sweep(folder, **options):
        with pytest.raises(pdg_jax.UserError, match="did not finish"):
            pdg_jax.sweep("demo", folder, overrides={"data.path": "synthetic:shapes:10"}, **options)
        return tasks

    monkeypatch.setattr(launch, "carry_out", record)
    return sweep


@pytest.mark.parametrize(
    ("methods", "budget"),
    [("erm coral", "full_batch"), ("erm epvt pldg", "small_batch"), ("erm probe", "small_batch")],
)
def test_all_methods_get_the_small_batch_or_none_does(tmp_path, monkeypatch, methods, budget):
    tasks = []
    monkeypatch.setattr(launch, "carry_out", lambda task, *_: tasks.append(task))
    with pytest.raises(pdg_jax.UserError, match="did not finish"):
        pdg_jax.sweep("custom", tmp_path, methods=methods.split(), overrides={"data.path": "synthetic:shapes:10"})
    assert [task.config["train"]["budget"] for task in tasks] == [budget] * len(methods.split())


def test_a_method_that_joins_later_gets_the_batch_and_steps_of_the_first_on_any_device(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "carry_out", lambda task, *_: pdg_jax.train(task.config, task.folder))
    keys = tiny_keys({"train.batch_size": "auto", "train.steps": 2})
    monkeypatch.setattr("pdg_jax.training.budget.CPU_BATCH", 6)
    pdg_jax.sweep("demo:erm", tmp_path, overrides=keys)
    monkeypatch.setattr("pdg_jax.training.budget.CPU_BATCH", 12)
    for _ in range(2):
        runs = pdg_jax.sweep("demo", tmp_path, methods=["erm", "coral"], overrides=keys)
    assert [record_of(run)["train"]["batch_size"] for run in runs] == [6, 6]


def test_the_questions_about_the_data_are_asked_before_any_run(tmp_path):
    data = shapes_copy(tmp_path)
    next(data.glob("ink/*/*")).write_bytes(b"cut short")
    with pytest.raises(pdg_jax.UserError, match="cannot be read") as refusal:
        pdg_jax.sweep("demo", tmp_path / "sweep", targets="all", overrides=tiny_keys({"data.path": data}))
    assert str(refusal.value).count("cannot be read.") == 1
    assert not (tmp_path / "sweep").exists()


def test_a_sweep_of_an_earlier_release_is_extended_with_its_defaults(tmp_path):
    begun = Begun(shutil.copytree(ROOT / "tests/stored/3/sweep", tmp_path / "sweep"))
    keys = {"data.path": "images", "data.augmentation": "gentle"}
    today = Experiment.parse(pdg_jax.load_config("custom:pldg", keys))
    new = begun.with_pinned("pldg", today, keys)
    data = new.settings.data
    assert (begun.budget, new.method.cluster_epochs, new.settings.train.probe_c) == ("auto", (0, 5), 0.01)
    assert (data.infer_roles, data.flips, data.crop, data.preprocess) == (False, "both", "square", "none")
    assert begun.with_pinned("pldg", today, ["method.cluster_epochs"]).method.cluster_epochs == (0,)


def test_the_grid_on_two_gpus(launched, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    grid = {"optim.lr": [0.1, 0.2], "method.gamma": [1, 2, 3]}
    tasks = launched(tmp_path, methods=["erm", "coral"], targets="all", seeds=[0, 1], grid=grid, launcher="gpus")
    assert len({task.folder for task, _ in tasks}) == len({str(task.config) for task, _ in tasks}) == (2 + 6) * 4 * 2
    assert {gpu for _, gpu in tasks} == {"2", "5"}


def test_leaving_one_out_adds_a_run_for_each_source(launched, tmp_path):
    targets = [task.config["data"]["target"] for task, _ in launched(tmp_path, rule="leave_one_out")]
    assert targets == ["poster", "poster,chalk", "poster,grain", "poster,ink"]


def test_a_sweep_that_lists_runs_with_too_few_domains_runs_the_rest(tmp_path, monkeypatch):
    trained, folder, data = [], tmp_path / "sweep", shapes_copy(tmp_path)
    shutil.rmtree(data / "ink")
    keys = tiny_keys({"data.path": data, "train.steps": 2, "train.eval_every": 2})

    def sweep(*wanted, seeds=(0,)):
        def carry_out(run, *_):
            trained.append(run.folder.name)
            if run.folder.name in wanted:
                pdg_jax.train(run.config, run.folder)

        trained.clear()
        monkeypatch.setattr(launch, "carry_out", carry_out)
        return pdg_jax.sweep("demo:coral", folder, seeds=seeds, rule="leave_one_out", overrides=keys)

    run, chalk, grain = (f"coral--poster--seed0{end}" for end in ("", "--without-chalk", "--without-grain"))
    with pytest.raises(pdg_jax.UserError, match=r"^Leave coral out.*needs 2 source domain"):
        sweep()
    assert not folder.exists()
    # The sweep begins while coral accepts one source.
    with monkeypatch.context() as patch, pytest.raises(pdg_jax.UserError, match=r"2 run\(s\) did not finish"):
        patch.setattr(METHODS["coral"], "min_domains", 1)
        sweep(chalk)

    with pytest.raises(pdg_jax.UserError, match=rf"^1 run\(s\) did not finish.*\n  {grain}: Leave coral out"):
        sweep(run)
    assert trained == [run]
    assert "2 of 3 runs have finished" in pdg_jax.report(folder, analyses=False).read_text()
    assert "Leave coral out" in (folder / "report/missing.csv").read_text()
    with pytest.raises(pdg_jax.UserError, match=r"^Leave coral out"):
        sweep(seeds=[0, 1])

    # A run that has begun is resumed, and a complete sweep has its scores.
    with monkeypatch.context() as patch:
        patch.setattr(METHODS["coral"], "min_domains", 1)
        sweep(grain)
    (folder / grain / "results.json").unlink()
    assert len(sweep(grain)) == 3
    assert trained == [grain]
    assert Comparison(folder).choices["coral", "poster", 0].step == 2


@pytest.mark.parametrize("study", STUDIES)
def test_each_arm_of_a_study_is_a_config_of_its_own(launched, tmp_path, study):
    assert len({str(task.config) for task, _ in launched(tmp_path, study=study)}) == len(STUDIES[study])


def test_a_random_search_is_seeded_and_can_be_widened():
    grid = {"a": range(10), "b": range(10)}
    assert plan.settings_to_try(grid, 20)[:5] == plan.settings_to_try(grid, 5)
    assert len({str(each) for each in plan.settings_to_try(grid, 500)}) == 100


def test_mistakes_are_refused_before_any_run(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for options, message in [
        ({"grid": {"optim.rl": [1]}}, "The nearest are optim.lr"),
        ({"grid": {"optim.lr": [1, "fast"]}}, "must be a number"),
        ({"targets": "inc,postr"}, "Unknown domain"),
        ({"launcher": "gpus"}, "no NVIDIA GPU"),
        ({"slurm": {"mem_gb": 8}}, "needs --launcher slurm"),
        ({"methods": ["probe"], "rule": "oracle"}, "probe has no steps"),
        ({"study": "pldg_clusters", "grid": {"method.clusters": [2]}}, "cannot vary method.clusters"),
    ]:
        with pytest.raises(pdg_jax.UserError, match=message):
            pdg_jax.sweep("demo", tmp_path / "sweep", overrides={"data.path": "synthetic:shapes:10"}, **options)
    assert not (tmp_path / "sweep").exists()
