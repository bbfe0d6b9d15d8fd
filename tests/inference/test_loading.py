"""`load_model` gives the run's own answers, for every form of image."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from PIL import Image
from scipy.special import softmax

import pdg_jax


@pytest.fixture(scope="module")
def model(clinic):
    return pdg_jax.load_model(clinic[0])


@pytest.fixture(scope="module")
def known(clinic):
    """Five target images, and the probabilities that the run wrote for them."""
    table = pd.read_csv(clinic[0] / "predictions.csv")[:5]
    return [clinic[1].parent / path for path in table["path"]], table.filter(like="p_").to_numpy()


@pytest.mark.parametrize(
    "form",
    [
        lambda files: files,
        lambda files: np.array(list(map(str, files))),
        lambda files: map(Path.read_bytes, files),
        lambda files: list(map(Image.open, files)),
        lambda files: np.stack([Image.open(file) for file in files]),
    ],
    ids=["paths", "an array of paths", "bytes", "Pillow", "one array"],
)
def test_every_form_of_image_gets_the_runs_answer(form, model, known):
    np.testing.assert_allclose(model.predict(form(known[0])), known[1], atol=1e-6)


def test_the_module_and_the_features_make_the_same_answer(model, known, clinic):
    assert model.classes == ("healthy", "ill")
    temperature, pixels = clinic[2]["calibration"]["temperature"], model.pixels(known[0])
    call = nnx.jit(lambda module, images: module(images))
    logits = (call(model.module, pixels) + call(model.module, pixels[:, :, ::-1])) / 2
    np.testing.assert_allclose(softmax(logits / temperature, axis=1), known[1], atol=1e-5)
    np.testing.assert_allclose(model.module.head(model.features(known[0])), logits, atol=1e-5)


def test_more_images_than_a_batch_and_none(model, known):
    many = model.predict(known[0] * model.forward.batch_size + known[0][:1])
    np.testing.assert_allclose(many[-6:], known[1][[0, 1, 2, 3, 4, 0]], atol=1e-6)
    assert (model.predict([]).shape, model.features([]).shape) == ((0, 2), (0, 16))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("photo.jpg", "Put a single image in one"),
        (np.zeros((20, 20, 3), np.uint8), "Put a single image in a list"),
        (np.zeros((1, 20, 20, 3)), "Image 0 is an array of float64"),
        ([np.zeros((20, 20), np.uint8), "lost.png"], r"Image 1 \(lost.png\)"),
    ],
)
def test_a_mistake_is_named(model, images, message):
    with pytest.raises(pdg_jax.UserError, match=message):
        model.predict(images)


def test_loading_and_predicting_set_nothing_in_jax_and_warn_of_nothing(clinic, known, monkeypatch, caplog):
    changed = []
    monkeypatch.setattr(jax.config, "update", lambda name, value: changed.append(name))
    pdg_jax.load_model(clinic[0]).predict(known[0])
    assert changed == []
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []
