from unittest import mock

import pytest

import pdg_jax
from pdg_jax.config import AUTO
from tests.support import tiny_config


@pytest.mark.parametrize(("method", "scratch", "c"), [("erm", True, 0.01), ("erm", False, AUTO), ("probe", True, AUTO)])
def test_the_warm_start_is_not_scaled_to_random_features_that_will_train(tmp_path, method, scratch, c):
    keys = {"train.warm_start": True} | ({"model.pretrained": "", "model.patch_size": 6} if scratch else {})
    with mock.patch("pdg_jax.training.start.fit_probe", side_effect=EOFError) as fit, pytest.raises(EOFError):
        pdg_jax.train(tiny_config(method, keys), tmp_path / "run")
    assert fit.call_args.args[2] == c
