"""What every method must do, through the real loop."""

import shutil

import numpy as np
import pytest

import pdg_jax
from pdg_jax.methods import METHODS
from pdg_jax.runs.run_folder import read_metrics
from tests.support import losses_of, tiny_config, train_until, weights_of

pytestmark = pytest.mark.usefixtures("quick_runs")

PROMPTED = {"method.cluster_epochs": (0, 1, 3), "method.centre_classes": True}
# So that each method's switches and clusterings fall on both sides of the stop.
KEYS = {
    "pldg": PROMPTED,
    "irm": {"method.switch_step": 3},
    "fishr": {"method.start_step": 3, "method.penalty": 1},
    # Its inner step is a sign step, which turns rounding in a gradient near 0 into a move as large as the rate.
    "mldg": {"optim.lr": 3e-3},
    "mmld": {"method.discriminator_width": 32},
}


@pytest.mark.parametrize("method", [name for name, kind in METHODS.items() if kind.takes_steps])
def test_learns_resumes_exactly_and_ignores_the_device_count(method, tmp_path, use_devices):
    config = tiny_config(method, {"train.steps": 60, "train.eval_every": 30, **KEYS.get(method, {})})
    results = pdg_jax.train(config, tmp_path / "whole")
    assert results["validation"]["accuracy"] > 0.6  # Chance is 0.25.

    train_until(6, config, tmp_path / "parts")
    shutil.copytree(tmp_path / "parts", tmp_path / "eight")
    assert pdg_jax.train(config, tmp_path / "parts") == results
    assert weights_of(tmp_path / "parts") == weights_of(tmp_path / "whole")
    assert read_metrics(tmp_path / "parts") == read_metrics(tmp_path / "whole")

    use_devices(8)
    train_until(13, config, tmp_path / "eight")
    np.testing.assert_allclose(losses_of(tmp_path / "eight"), losses_of(tmp_path / "whole")[:13], rtol=1e-4)


def test_a_method_in_the_users_own_file_trains(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dataclasses, pdg_jax\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Shifted(pdg_jax.Method):\n"
        "    shift: float = 0.0\n"
        "    def loss(self, model, state, batch, step, key):\n"
        "        risk = model.task.cross_entropy(pdg_jax.forward(model, batch)[1], batch.labels).mean()\n"
        "        return risk + self.shift, state, {'risk': risk}\n"
    )
    results = pdg_jax.train(tiny_config(f"{tmp_path}/mine.py:Shifted", {"method.shift": 5}), tmp_path / "run")
    assert [line["loss"] - line["risk"] for line in read_metrics(tmp_path / "run")] == pytest.approx([5] * 12)
    (tmp_path / "mine.py").unlink()
    assert pdg_jax.evaluate(tmp_path / "run") == results
