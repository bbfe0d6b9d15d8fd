"""The command line's grammar, its version, and its answers to mistyped keys."""

import re
import tomllib

import pytest

import pdg_jax
from pdg_jax.flags import COMMANDS, parse_command_line
from pdg_jax.main import main
from tests.support import ROOT


def test_the_version_is_the_changelogs_newest(capsys):
    (newest, *_) = re.findall(r"^## (\d+\.\d+\.\d+)$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"pdg-jax {newest}\n"
    assert pdg_jax.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == newest


def test_no_arguments_list_the_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    assert re.findall(r"^    (\w+) ", capsys.readouterr().out, re.MULTILINE) == list(COMMANDS)


@pytest.mark.parametrize(
    "line",
    [
        "--config demo --config.seed=1",
        "--config.seed 1 --config=demo",
        "train --config.seed=1 --config demo",
    ],
)
def test_the_default_command_is_train(line):
    assert parse_command_line(line.split()) == (
        "train",
        {"config": "demo", "recipe": None, "workdir": None},
        {"seed": "1"},
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("train.stpes", "train.steps"),
        ("lr", "optim.lr"),
        ("train.lr", "optim.lr"),
        ("data.image_size", "model.image_size"),
        ("batchsize", "train.batch_size"),
        ("train.batch", "train.batch_size"),
        ("data.label", "data.label_"),
        ("nothing.like.any", ""),
    ],
)
def test_a_mistyped_key_is_answered_with_the_nearest_few(given, meant):
    with pytest.raises(pdg_jax.UserError, match="Unknown config key") as refusal:
        pdg_jax.load_config("custom", {given: 1})
    suggested = re.findall(r"\b(?:data|model|train|optim|runtime|method)\.\w+", str(refusal.value).split("'")[2])
    assert 1 <= len(suggested) <= 3
    assert suggested[0].startswith(meant)
