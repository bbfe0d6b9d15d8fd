import os

import pytest

from pdg_jax.files import storage
from pdg_jax.files.arguments import model_folder
from pdg_jax.files.storage import cache_folder


def mode(path):
    return path.stat().st_mode & 0o777


def opened(*folders):
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o755)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PDG_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("exists", [False, True])
def test_the_cache_is_private(root, exists):
    opened(*[root, root / "prepared"] * exists)
    assert (mode(cache_folder("prepared")), mode(root)) == (0o700, 0o700)


def test_a_folder_with_other_things_keeps_its_mode_and_ours_are_closed(root):
    opened(root, root / "notes", root / "audits")
    cache_folder("prepared")
    assert [mode(root / name) for name in ("", "notes", "audits", "prepared")] == [0o755, 0o755, 0o700, 0o700]


def test_each_user_of_a_shared_cache_has_a_folder(root, monkeypatch):
    opened(root, root / "prepared")
    monkeypatch.setattr(storage, "_is_own", lambda path: False)
    folder = cache_folder("prepared")
    assert (folder.name, mode(folder), mode(root / "prepared")) == (f"prepared-{os.geteuid()}", 0o700, 0o755)


def test_a_sites_folder_stands_for_its_bundle_and_a_run_does_not(tmp_path):
    opened(tmp_path / "bundle")
    (tmp_path / "bundle/bundle.json").touch()
    assert model_folder(tmp_path) == model_folder(tmp_path / "bundle") == str(tmp_path / "bundle")
    (tmp_path / "config.json").touch()
    assert [model_folder(each) for each in (tmp_path, "", "facebook/x")] == [str(tmp_path), "", "facebook/x"]
