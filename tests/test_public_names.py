"""Every public name has a reference docstring whose example runs, and the programs in examples/ run."""

import ast
import doctest
import inspect
import runpy
import sys

import pytest

import pdg_jax
from pdg_jax.data.readers.synthetic import shapes_folder
from pdg_jax.sweeps import launch
from tests.support import ROOT, tiny_backbone

pytestmark = pytest.mark.usefixtures("quick_runs")

# Later examples use the runs of these.
FIRST = ["train", "sweep"]


@pytest.mark.parametrize("name", pdg_jax.__all__)
def test_the_docstring_names_every_argument_and_the_result(name):
    public = getattr(pdg_jax, name)
    assert "Example:" in public.__doc__
    if inspect.isfunction(public):
        arguments = public.__doc__.partition("Args:")[2].partition("Returns:")
        assert [each for each in inspect.signature(public).parameters if f"{each}: " not in arguments[0]] == []
        assert arguments[1]


def test_editors_are_shown_every_public_name():
    tree = ast.parse((ROOT / "pdg_jax/__init__.py").read_text())
    (for_editors,) = (node.body for node in tree.body if isinstance(node, ast.If))
    shown = {alias.name: node.module for node in for_editors for alias in node.names}
    assert shown == {name: getattr(pdg_jax, name).__module__ for name in pdg_jax.__all__}


def test_every_docstrings_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "carry_out", lambda run, *_: pdg_jax.train(run.config, run.folder))
    runner = doctest.DocTestRunner()
    for name in dict.fromkeys([*FIRST, *pdg_jax.__all__]):
        example = doctest.DocTestParser().get_doctest(getattr(pdg_jax, name).__doc__, {}, name, None, None)
        assert example.examples
        runner.run(example)
    assert runner.failures == 0


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_own_loop_trains_on_a_folder(monkeypatch, capsys):
    run_example("own_loop.py", monkeypatch, shapes_folder("shapes:10"), tiny_backbone(), 12, 60)
    first, last = capsys.readouterr().out.removeprefix("The loss went from ").partition(".\n")[0].split(" to ")
    assert float(last) < float(first)


def test_predicting_from_arrays(clinic, monkeypatch, capsys):
    run_example("predict_arrays.py", monkeypatch, clinic[0])
    assert capsys.readouterr().out.endswith("Features: (3, 16)\nGradient: (3, 12, 12, 3)\n")
