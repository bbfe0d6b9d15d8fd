"""A command replaces only its own kind of file, takes no URL for a path, and explains a mistaken call."""

import errno
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import pdg_jax
from pdg_jax.devices.hardware import enable_compilation_cache
from pdg_jax.files.storage import cache_folder, replacing
from pdg_jax.reporting.page import Section, write_report
from pdg_jax.runs.experiment import Experiment
from pdg_jax.scoring.score_tables import Table
from tests.support import ROOT, tiny_backbone, tiny_config

RUN = ROOT / "tests/stored/1/sweep/pldg--b--seed0"
IMAGES = ROOT / "tests/stored/1/images"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        lambda url: pdg_jax.train(tiny_config(), url),
        lambda url: pdg_jax.train(tiny_config(keys={"data.path": url}), "run"),
        lambda url: pdg_jax.train(tiny_config(keys={"model.pretrained": url}), "run"),
        lambda url: pdg_jax.audit(tiny_config(), f"{url}.json"),
        lambda url: pdg_jax.sweep("demo", url),
        lambda url: pdg_jax.evaluate(url),
        lambda url: pdg_jax.evaluate(RUN, url),
        lambda url: pdg_jax.evaluate(RUN, out=f"{url}.json"),
        lambda url: pdg_jax.predict(url, IMAGES, "a.csv"),
        lambda url: pdg_jax.predict(RUN, url, "a.csv"),
        lambda url: pdg_jax.predict(RUN, IMAGES, f"{url}.csv"),
        lambda url: pdg_jax.export(RUN, url),
        lambda url: pdg_jax.report(url),
        lambda url: pdg_jax.soup([RUN, RUN], url),
        lambda url: pdg_jax.convert(tiny_backbone(), url),
        lambda url: pdg_jax.convert(url, "weights"),
    ],
)
def test_a_url_is_refused_and_makes_no_folder(tmp_path, call):
    # The second is what pathlib makes of the first.
    for url in ("nowhere://bucket/x", "nowhere:/bucket/x"):
        with pytest.raises(pdg_jax.UserError, match="is a URL"):
            call(url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "call"),
    [
        ("a.csv", "path,label\nx.png,ill\n", lambda: pdg_jax.predict(RUN, IMAGES, "a.csv")),
        ("a.csv", "path,prediction,error,checked by\n", lambda: pdg_jax.predict(RUN, IMAGES, "a.csv")),
        ("a.json", '{"name": "mine"}', lambda: pdg_jax.evaluate(RUN, out="a.json")),
        ("a.json", "[", lambda: pdg_jax.audit(tiny_config(), "a.json")),
        ("validation.csv", "path,label\n", lambda: pdg_jax.train(tiny_config(), ".")),
        ("predictions.csv", "mine", lambda: pdg_jax.soup([RUN, RUN], ".")),
        ("backbone.json", "{}", lambda: pdg_jax.convert(tiny_backbone(), ".")),
        ("report.html", "<p>Mine", lambda: report("scores")),
        ("report/scores.tex", "mine", lambda: report("scores")),
    ],
)
def test_a_users_file_is_not_replaced(tmp_path, monkeypatch, name, content, call):
    monkeypatch.setattr("pdg_jax.commands.soup._check", lambda *_: None)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(pdg_jax.UserError, match=name.removeprefix("report/")):
        call()
    assert (tmp_path / name).read_text() == content


def test_a_config_is_no_url_but_may_name_a_method_by_its_absolute_path(tmp_path):
    (tmp_path / "mine.py").write_text("from pdg_jax.methods import ERM as Mine")
    assert pdg_jax.load_config(f"demo:{tmp_path}/mine.py:Mine").method.name == f"{tmp_path}/mine.py:Mine"
    with pytest.raises(pdg_jax.UserError, match="is a URL"):
        pdg_jax.load_config("nowhere://bucket/config.py")


def report(*tables):
    sections = [Section("Run", [Table(name, "", ["a"], [["1"]]) for name in tables])]
    return write_report(Path(), "Report on it", sections)


def test_a_report_removes_its_own_stale_files_and_no_others(tmp_path):
    report("scores", "stale")
    (tmp_path / "report/figure.tex").write_text("mine")
    report("scores")
    expected = {"scores.csv", "scores.tex", "tables.md", "figure.tex"}
    assert {each.name for each in (tmp_path / "report").glob("[!.]*")} == expected
    # As the first release left it.
    (tmp_path / "report/.written.json").unlink()
    report("scores")
    assert {each.name for each in (tmp_path / "report").glob("[!.]*")} == expected


def test_a_short_report_leaves_the_first_releases_other_files_replaceable(tmp_path):
    report("scores", "analysis")
    (tmp_path / "report/.written.json").unlink()
    (tmp_path / "report/analysis.csv").write_text("old")
    for _ in range(2):
        report("scores")
    assert (tmp_path / "report/analysis.csv").read_text() == "old"
    (tmp_path / "report/later.csv").write_text("mine")
    with pytest.raises(pdg_jax.UserError, match=r"has later\.csv, which no earlier report wrote"):
        report("analysis", "later")
    report("analysis")
    assert (tmp_path / "report/analysis.csv").read_text().split() == ["a", "1"]


def test_a_command_replaces_its_own_output(tmp_path):
    shutil.copy(ROOT / "tests/stored/1/answers.csv", "a.csv")
    assert len(pdg_jax.predict(RUN, IMAGES / "a0.png", "a.csv").read_text().splitlines()) == 2
    assert pdg_jax.convert(tiny_backbone(), "weights") == pdg_jax.convert(tiny_backbone(), "weights")


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with replacing(tmp_path / "a.csv") as first:
        first.write_text("first")
        with replacing(tmp_path / "a.csv") as second:
            second.write_text("second")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["first"]


def test_a_full_disk_is_explained_and_the_old_file_stays(tmp_path):
    (tmp_path / "a.csv").write_text("old")
    with pytest.raises(pdg_jax.UserError, match=r"a\.csv: No space.*Free"), replacing(tmp_path / "a.csv"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_compiling_needs_no_cache_and_what_does_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "blocked").touch()
    monkeypatch.setenv("PDG_JAX_CACHE", str(tmp_path / "blocked/cache"))
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        enable_compilation_cache()
        assert jax.config.values["jax_compilation_cache_dir"] is None
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
    with pytest.raises(pdg_jax.UserError, match="Set PDG_JAX_CACHE"):
        cache_folder("prepared")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pdg_jax.sweep(tiny_config(), "sweep"), "by its name"),
        (lambda: pdg_jax.sweep("demo", "sweep", grid={"optim.lr": 1e-3}), "list of values for optim.lr"),
        (lambda: pdg_jax.train("demo", "run"), "load_config"),
        (lambda: pdg_jax.train("my_method.py", "run"), "load_config"),
        (lambda: pdg_jax.audit(None), "load_config"),
        (lambda: pdg_jax.load_config("demo", ["seed=1"]), "dictionary"),
        (lambda: pdg_jax.predict(RUN, [IMAGES], "a.csv"), "--data takes a path"),
        (lambda: pdg_jax.evaluate(tiny_config()), "--workdir takes a path"),
        (lambda: pdg_jax.evaluate(ROOT / "tests/stored/1/bundle"), "is a bundle"),
        (lambda: pdg_jax.soup("runs", "soup"), "list of two"),
    ],
)
def test_a_mistaken_call_gets_its_cure(call, message):
    with pytest.raises(pdg_jax.UserError, match=message):
        call()


def test_numpys_numbers_serve_as_values():
    keys = {"optim.lr": np.logspace(-5, -3, 3)[2], "seed": np.int64(3), "method.cluster_epochs": np.arange(2)}
    config = tiny_config("pldg", keys | {"train.warm_start": np.True_})
    config.optim.head_lr = np.float64(0.5)
    plain = Experiment.parse(config).plain()
    assert (plain["optim"]["lr"], plain["optim"]["head_lr"], plain["seed"]) == (0.001, 0.5, 3)
    assert (plain["method"]["cluster_epochs"], plain["train"]["warm_start"]) == ([0, 1], True)
