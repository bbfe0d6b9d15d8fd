"""Eight simulated devices, of which a test uses one unless it asks; and one cache for the whole session."""

import functools
import gc
import logging
import os

import jax
import pytest

from pdg_jax.devices.mesh import Layout

os.environ["NO_GCE_CHECK"] = "true"
os.environ["JAX_PLATFORMS"] = "cpu"
# The models are tiny, so compiling is most of the time.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
# The tests already fill every core, so the libraries' own threads would only wait for one another.
os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
os.environ["OMP_NUM_THREADS"] = "1"
if jax.__version_info__ < (0, 11):  # Later versions abort on this flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# Tracing makes millions of small objects, which Python would otherwise search for cycles again and again.
gc.set_threshold(100_000, 20, 100)

_create = Layout.create


@pytest.fixture(scope="session", autouse=True)
def session(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PDG_JAX_CACHE", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"))
        patch.setattr(Layout, "create", functools.partial(_create, devices=jax.devices()[:1]))
        yield


@pytest.fixture
def caplog(caplog, monkeypatch):
    """An earlier test's call of `main` may have kept the package's log from the root logger."""
    monkeypatch.setattr(logging.getLogger("pdg_jax"), "propagate", True)
    return caplog


@pytest.fixture
def quick_runs(monkeypatch):
    """For tests that train and do not look at intervals: few resamples, and a resume does not trace its step again."""
    from pdg_jax.training import run

    monkeypatch.setattr("pdg_jax.evaluation.metrics.resamples_for", lambda images: 10)
    build, built = run.build_step, {}

    def build_once(experiment, predictor, dataset, layout):
        key = (repr(experiment), predictor.architecture, dataset.fingerprint, layout)
        if key not in built:
            built[key] = build(experiment, predictor, dataset, layout)
        return built[key]

    monkeypatch.setattr(run, "build_step", build_once)


@pytest.fixture
def use_devices(monkeypatch):
    return lambda count: monkeypatch.setattr(
        Layout, "create", functools.partial(_create, devices=jax.devices()[:count])
    )


@pytest.fixture(scope="session")
def clinic(tmp_path_factory, session):
    """A finished two-class DoPrompt run on a table with groups: (run, table, results). Tests leave it unchanged."""
    import pdg_jax
    from tests.support import clinic_table, tiny_config

    root = tmp_path_factory.mktemp("clinic")
    table = clinic_table(root)
    keys = {"data.path": table, "data.target": "poster", "model.test_flips": "horizontal", "train.metric": "auc"}
    return root / "run", table, pdg_jax.train(tiny_config("doprompt", keys), root / "run")
