import json
import os
import shutil
import site
import subprocess
import sys

from tests.support import ROOT, flags


def test_a_wheel_has_every_file_and_trains_the_demo_from_another_folder(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for name in ("pdg_jax", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {each.relative_to(source / "pdg_jax") for each in (source / "pdg_jax").rglob("*.*")}
    install = ["uv", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--python", sys.executable]
    subprocess.run([sys.executable, "-m", *install, "--target", installed, source], check=True)
    assert [each for each in files if not (installed / "pdg_jax" / each).exists()] == []

    # Without `site`, the editable install is out of reach and its dependencies are not.
    command = [sys.executable, "-S", installed / "bin/pdg-jax", "--config", "demo:erm", "--workdir", "run", *flags()]
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert json.loads((tmp_path / "run/results.json").read_text())["targets"]["poster"]["n"] == 40
