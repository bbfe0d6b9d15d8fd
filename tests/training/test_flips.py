"""With data.flips=auto, the recipe flips only where a probe shows that a mirrored image keeps its class."""

import json

import numpy as np
import pytest
from PIL import Image

import pdg_jax
from tests.support import tiny_config

pytestmark = pytest.mark.usefixtures("quick_runs")
RED, GREEN, WHITE = (200, 0, 0), (0, 200, 0), (200, 200, 200)
LEFT, RIGHT, ACROSS, NOWHERE = slice(0, 12), slice(12, 24), slice(0, 24), slice(0, 0)


@pytest.mark.parametrize(
    ("classes", "count", "flips"),
    [
        pytest.param([(RED, ACROSS), (GREEN, ACROSS)], 30, "horizontal", id="colours"),
        pytest.param([(WHITE, LEFT), (WHITE, RIGHT)], 30, "none", id="left and right"),
        pytest.param([(RED, ACROSS), (WHITE, LEFT), (WHITE, RIGHT)], 30, "none", id="two sided classes of three"),
        pytest.param([(RED, NOWHERE), (RED, NOWHERE)], 30, "none", id="classes that the probe cannot tell apart"),
        pytest.param([(RED, ACROSS), (GREEN, ACROSS)], 10, "none", id="too few images"),
    ],
)
def test_flips_follow_the_task(tmp_path, classes, count, flips):
    rng = np.random.default_rng(0)
    for label, (colour, columns) in enumerate(classes):
        (folder := tmp_path / f"images/class{label}").mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 55, (24, 24, 3), np.uint8)
            pixels[:, columns] += np.array(colour, np.uint8)
            Image.fromarray(pixels).save(folder / f"{label}-{index}.png")
    keys = {"data.path": tmp_path / "images", "data.target": "", "data.augmentation": "trivial"}
    pdg_jax.train(tiny_config("probe", keys | {"model.test_flips": "auto"}), tmp_path / "run")
    assert json.loads((tmp_path / "run/config.json").read_text())["data"]["flips"] == flips
    assert pdg_jax.load_model(tmp_path / "run").predictor.flips == flips
