"""Eight simulated devices, of which a test uses one unless it asks; and one cache for the whole session."""

import copy
import functools
import gc
import json
import logging
import os

import filelock
import jax
import pytest

from pdg_jax.devices import passes
from pdg_jax.devices.mesh import Layout
from tests.buckets import bucket, gate, gs, gs_server, s3, s3_server  # noqa: F401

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
# Runs that differ only in these keys have the same step.
NOT_IN_THE_STEP = {
    *("data.path", "data.sources", "data.image_folder", "data.target", "model.pretrained", "model.test_flips"),
    *("data.positive", "data.group_rule", "data.grey_range", "data.subgroups", "data.check_quality", "data.fold"),
    *("train.decision", "train.sensitivity"),
    *("train.log_every", "train.checkpoint_every", "train.patience", "train.select", "train.metric"),
    *("train.checkpoint_minutes", "train.keep_checkpoints", "train.minutes", "train.probe_images"),
}


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """The same for all of xdist's workers."""
    root = tmp_path_factory.getbasetemp()
    return root.parent if "PYTEST_XDIST_WORKER" in os.environ else root


@pytest.fixture(scope="session", autouse=True)
def session(shared_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PDG_JAX_CACHE", str(shared_folder / "cache"))
        patch.setattr(Layout, "create", functools.partial(_create, devices=jax.devices()[:1]))
        # A process keeps only the last few models' compiled passes, and the tests go back and forth among many.
        patch.setattr(passes, "_compiled", functools.lru_cache(maxsize=32)(passes._compiled.__wrapped__))
        yield


@pytest.fixture
def caplog(caplog, monkeypatch):
    """An earlier test's call of `main` may have kept the package's log from the root logger."""
    monkeypatch.setattr(logging.getLogger("pdg_jax"), "propagate", True)
    return caplog


@pytest.fixture(scope="session")
def built_steps():
    return {}


@pytest.fixture
def quick_runs(monkeypatch, built_steps):
    """A run takes over the compiled step of an earlier one like it. Not for a test that patches what a step traces."""
    from pdg_jax.config import flatten
    from pdg_jax.runs.run_start import method_digest
    from pdg_jax.training import plan

    build = plan.build_step

    def build_once(experiment, predictor, dataset, layout):
        config = {key: value for key, value in flatten(experiment.plain()).items() if key not in NOT_IN_THE_STEP}
        model = (predictor.architecture, predictor.kernels, method_digest(experiment.method))
        task = plan.task_of(experiment.settings, dataset, len(predictor.domains), predictor.architecture.feature_width)
        key = (repr(sorted(config.items())), model, task, len(dataset.train_rows), layout)
        step = copy.copy(built_steps[key]) if key in built_steps else build(experiment, predictor, dataset, layout)
        step.settings, built_steps[key] = experiment.settings, step
        return step

    monkeypatch.setattr(plan, "build_step", build_once)


@pytest.fixture
def use_devices(monkeypatch):
    return lambda count: monkeypatch.setattr(
        Layout, "create", functools.partial(_create, devices=jax.devices()[:count])
    )


@pytest.fixture(scope="session")
def clinic(shared_folder, session):
    """A finished two-class DoPrompt run on a table with groups: (run, table, results). Tests leave it unchanged."""
    import pdg_jax
    from tests.support import clinic_table, tiny_config

    root = shared_folder / "clinic"
    table, run = root / "labels.csv", root / "run"
    keys = {"data.path": table, "data.target": "poster", "model.test_flips": "horizontal", "train.metric": "auc"}
    keys["data.positive"] = "ill"
    with filelock.FileLock(shared_folder / "clinic.lock"):
        if not root.exists():
            clinic_table(root)
            return run, table, pdg_jax.train(tiny_config("doprompt", keys), run)
    return run, table, json.loads((run / "results.json").read_text())
