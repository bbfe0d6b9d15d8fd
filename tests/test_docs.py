"""The manual's quick commands run as printed, and its slow ones parse."""

import logging
import re
import shlex
import subprocess
import sys

import pytest

import pdg_jax
from pdg_jax.config import flatten
from pdg_jax.main import main
from pdg_jax.methods import METHODS
from tests.support import ROOT, flags

pytestmark = pytest.mark.usefixtures("quick_runs")

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(text):
    """The arguments of each `pdg-jax`, with the page's variables filled in."""
    text = text.replace("\\\n", " ")
    for name, value in re.findall(r"^(\w+)=\(([^)]*)\)$", text, re.MULTILINE):
        text = text.replace(f'"${{{name}[@]}}"', value.replace("\n", " "))
    return [shlex.split(line, comments=True) for line in re.findall(r"^(?:srun )?pdg-jax (.*)", text, re.MULTILINE)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("pdg_jax"), "handlers", [])


def test_the_first_run(tmp_path, capsys):
    """On smaller images and batches than the demo's."""
    train, *others = commands(blocks("start.md", "bash")[0])
    smaller = ["--config.model.image_size=16", "--config.train.batch_size=12"]
    assert [main(each) for each in (train + smaller, *others)] == [0, 0, 0]
    trained, evaluated = capsys.readouterr().out.split("doprompt at step")[1:]
    scores, sentences = trained.split("\n\n", 1)
    assert sentences.startswith("On poster (")
    # evaluate prints what train did, and report its sentences.
    assert evaluated == f"{scores}\n\n{sentences}{sentences}"
    assert sentences.partition("\n")[0] in (tmp_path / "runs/first/report.html").read_text()


def test_adding_a_method(tmp_path):
    (tmp_path / "vrex.py").write_text(blocks("adding-a-method.md", "python")[0])
    assert main([*commands(blocks("adding-a-method.md", "bash")[0])[0], *flags()]) == 0
    assert '"penalty":' in (tmp_path / "runs/vrex/metrics.jsonl").read_text()


def test_the_python_page(capsys):
    names = {}
    exec("".join(blocks("python.md", "python")), names)
    accuracy, answer = capsys.readouterr().out.split()
    assert 0 <= float(accuracy) <= 1
    assert answer == pdg_jax.load_model("runs/demo").classes[names["probabilities"][0].argmax()]
    assert names["state"].step == 3


def test_the_config_file(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("config.md", "python")[0])
    assert pdg_jax.load_config("mine.py:pldg").method.centre_classes


@pytest.mark.parametrize("page", PAGES)
def test_every_printed_command_has_real_flags_and_keys_and_every_link_a_file(page, monkeypatch):
    calls = []
    for name in ("train", "audit", "evaluate", "predict", "explain", "convert", "rank", "export", "soup"):
        monkeypatch.setattr(pdg_jax, name, lambda **flags: calls.append(flags), raising=False)
    monkeypatch.setattr(pdg_jax, "adapt", lambda **flags: calls.append(flags) or {"summary": []}, raising=False)
    monkeypatch.setattr(
        pdg_jax,
        "sweep",
        lambda **flags: calls.append(pdg_jax.load_config(flags["config"], flags["overrides"])),
        raising=False,
    )
    monkeypatch.setattr("pdg_jax.commands.report.page_and_summary", lambda **flags: calls.append(flags) or (None, []))
    monkeypatch.setattr("pdg_jax.commands.rank.show", str)
    monkeypatch.setattr("pdg_jax.commands.audit.summary", str)
    monkeypatch.setattr("pdg_jax.commands.printing.in_words", lambda *arguments: "")
    printed = [each for each in commands("\n".join(blocks(page, "bash"))) if ".py:" not in str(each)]
    assert [main(each) for each in printed] == [0] * len(calls)
    for link in re.findall(r"\]\((?!https:)([\w./-]+)", PAGES[page]):
        assert (ROOT / ("" if page == "README.md" else "docs") / link).exists()


def test_the_reference_has_every_key_method_and_function_and_no_other_key():
    keys = {key for method in METHODS for key in flatten(pdg_jax.default_config(method).to_dict())} - {
        "method.name",
        "seed",
    }
    named = set(
        re.findall(r"`((?:data|model|train|optim|runtime|method)\.[a-z_]+)", PAGES["config.md"] + PAGES["methods.md"])
    )
    assert named == keys
    assert [name for name in METHODS if f"| `{name}` |" not in PAGES["methods.md"]] == []
    assert [name for name in pdg_jax.__all__ if f"`{name}" not in PAGES["python.md"]] == []


def test_help_imports_nothing_heavy():
    program = (
        "import sys, pdg_jax.main as m; m._parser('train').format_help(); print({'jax', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
