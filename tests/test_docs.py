"""The manual's quick commands run as printed, and its slow ones parse."""

import json
import logging
import re
import shlex
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pandas as pd
import pytest

import pdg_jax
from pdg_jax.config import AUTO, flatten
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
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(logging.getLogger("pdg_jax"), "handlers", [])


def run_line(line, capsys):
    """Returns what a line of the tutorial prints. Training is shortened, and no script may import JAX."""
    program, *arguments = shlex.split(line)
    if program == "python":
        script = (
            "import runpy, sys; sys.modules['jax'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], {}, '__main__')"
        )
        return subprocess.check_output([sys.executable, "-B", "-c", script, *arguments], text=True)
    assert program == "pdg-jax"
    shorter = ["--config.model.image_size=16", "--config.train.steps=20"] if arguments[0] == "--config" else []
    assert main(arguments + shorter) == 0
    return capsys.readouterr().out


def test_the_tutorial(capsys):
    printed = []
    for step in re.findall(r"^## \d.*?(?=^## )", PAGES["tutorial.md"], re.DOTALL | re.MULTILINE):
        _, lines, prose = re.split(r"```bash\n(.*?)```", step, flags=re.DOTALL)
        outputs = [run_line(line, capsys) for line in lines.replace("\\\n", " ").splitlines()]
        printed += outputs
        for quoted in re.findall(r"(?<!`)`(\w[^`\n]*)`", prose):
            if quoted.startswith("tutorial/"):
                assert Path(quoted).exists()
            elif " " in quoted:
                assert quoted in "".join(outputs)
    _, audited, trained, evaluated, reported, _, _, _, served, adapted = printed

    assert "4 of the 300 images of west are copies" in audited
    assert "\n1 finding. It does not stop training." in audited
    assert "Every prediction and score follows that threshold." in trained
    card = Path("tutorial/bundle/README.md").read_text()
    assert "random weights. The terms of the training data apply" in card
    assert "chose its step" not in card
    sentences = trained.split("\n\n", 1)[1]
    (score,) = re.findall(r"^On west \(.*", sentences, re.MULTILINE)
    assert (evaluated, reported) == (trained, sentences)
    assert score in Path("tutorial/run/report.html").read_text()
    assert [len(pd.read_csv(f"tutorial/{name}.csv")) for name in ("answers", "patients")] == [300, 150]

    scored = pd.read_csv("tutorial/run/predictions.csv", index_col="path").loc["west/0100.png"]
    at_coast = pd.read_csv(pdg_jax.predict("tutorial/coast", "tutorial/clinic/coast/0112.png", "one.csv")).iloc[0]
    for answer, row in ((json.loads(served), scored), (json.loads(adapted), at_coast)):
        assert answer["probabilities"]["melanoma"] == pytest.approx(row["p_melanoma"], abs=1e-4)
        assert answer["above_threshold"] == row["above_threshold"]


@pytest.mark.parametrize(("arguments", "words"), [([], "required: bundle, image"), ([".", "a.png"], "OUT/bundle")])
def test_serve_says_what_it_needs(arguments, words):
    ended = subprocess.run([sys.executable, "examples/serve.py", *arguments], capture_output=True, text=True)
    assert ended.returncode == 2
    assert words in ended.stderr


def test_no_two_commands_write_to_one_place():
    written = []
    for arguments in commands("\n".join(block for page in PAGES for block in blocks(page, "bash"))):
        flag = "--workdir" if arguments[0] in ("--config", "sweep", "crossval") else "--out"
        written += [arguments[arguments.index(flag) + 1]] if flag in arguments else []
    assert sorted(written) == sorted(set(written))
    assert [page for page in PAGES if "tutorial/" in PAGES[page]] == ["tutorial.md"]


def test_adding_a_method(tmp_path):
    (tmp_path / "vrex.py").write_text(blocks("adding-a-method.md", "python")[0])
    assert main([*commands(blocks("adding-a-method.md", "bash")[0])[0], *flags()]) == 0
    assert '"penalty":' in (tmp_path / "runs/vrex/metrics.jsonl").read_text()


def test_the_python_page(capsys):
    names = {}
    exec("".join(blocks("python.md", "python")), names)
    accuracy, answer = capsys.readouterr().out.split()
    assert 0 <= float(accuracy) <= 1
    assert answer == pdg_jax.load_model("runs/python").classes[names["answers"].filter(like="p_").iloc[0].argmax()]
    assert names["state"].step == 3


def test_the_config_file(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("config.md", "python")[0])
    assert pdg_jax.load_config("mine.py:pldg").method.centre_classes


@pytest.mark.parametrize("page", PAGES)
def test_every_printed_command_has_real_flags_and_keys(page, monkeypatch):
    calls = []
    for name in ("train", "audit", "evaluate", "predict", "explain", "convert", "rank", "export", "soup", "crossval"):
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


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))])
def test_every_link_has_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / (name or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings)], name


def value_of(text):
    """A default as the reference writes it, in the form that `plain` gives."""
    try:
        return float(Fraction(text))
    except ValueError:
        return "" if text == "empty" else text


def plain(config):
    def one(value):
        if isinstance(value, tuple):
            return value_of(",".join(map(str, value)))
        return "auto" if value == AUTO else value_of(str(value))

    return {key: one(value) for key, value in flatten(config.to_dict()).items() if key != "method.name"}


@pytest.mark.parametrize(("column", "recipe"), [(1, "papers"), (2, "recommended")])
def test_the_reference_has_the_defaults_of_the_code(column, recipe):
    def defaults(method):
        return plain(pdg_jax.default_config(method) if recipe == "papers" else pdg_jax.load_config(f"custom:{method}"))

    stated = {}
    for row in re.findall(r"^\| (`.*)", PAGES["config.md"], re.MULTILINE):
        cells = row.split(" | ")
        keys, values = cells[0].replace("`", "").split(", "), cells[column].removesuffix(" |").split(", ")
        stated |= zip(keys, map(value_of, values * len(keys) if len(values) == 1 else values), strict=True)
    assert stated == defaults("pldg")

    differences = {"pldg": {}}
    for methods, line in re.findall(r"^- (`.*?): (.*)", PAGES["config.md"], re.MULTILINE):
        own = {key: value_of(text) for key, text in re.findall(r"`(method\.\w+)` ([^\s,]+)", line)}
        differences |= dict.fromkeys(methods.replace("`", "").split(", "), own)
    for method in METHODS:
        actual, own = defaults(method), differences.get(method, {})
        assert actual == {key: stated.get(key) for key in actual} | own, method


def test_the_reference_has_every_key_method_and_function_and_no_other_key():
    keys = {key for method in METHODS for key in flatten(pdg_jax.default_config(method).to_dict())} - {
        "method.name",
        "seed",
    }
    pattern = r"`((?:data|model|train|optim|runtime|method)\.[a-z_]+)"
    assert set(re.findall(pattern, PAGES["config.md"])) == keys
    files = {"model.onnx", "model.stablehlo", "model.safetensors", "train.csv"}
    assert set(re.findall(pattern, "".join(PAGES.values()) + (ROOT / "CHANGELOG.md").read_text())) - files == keys
    assert [name for name in METHODS if f"| `{name}` |" not in PAGES["methods.md"]] == []
    assert [name for name in pdg_jax.__all__ if f"`{name}" not in PAGES["python.md"]] == []


def test_help_imports_nothing_heavy():
    program = "import sys, pdg_jax.main; pdg_jax.flags.build_parser(); print({'jax', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
