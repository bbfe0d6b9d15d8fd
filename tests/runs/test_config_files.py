import pytest

import pdg_jax
from pdg_jax.config import AUTO
from pdg_jax.runs.experiment import Experiment


def test_a_rate_that_the_recipe_left_open_can_be_assigned():
    config = pdg_jax.load_config("custom", {"optim.head_lr": "auto"})
    config.optim.lr = config.optim.head_lr = 1e-5
    assert Experiment.parse(config).settings.optim.lr == 1e-5


def test_epochs_that_are_asked_for_replace_the_configs_steps():
    assert pdg_jax.load_config("pacs", {"train.epochs": 3}).train.steps == AUTO
    assert pdg_jax.load_config("pacs", {"train.epochs": 3, "train.steps": 7}).train.steps == 7


def test_a_sensitivity_needs_its_class_named():
    with pytest.raises(pdg_jax.UserError, match=r"data\.positive"):
        Experiment.parse(pdg_jax.load_config("custom", {"train.sensitivity": 0.9}))


def test_a_config_file_must_return_its_config(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config(): pass")
    with pytest.raises(pdg_jax.UserError, match="must return"):
        pdg_jax.load_config(tmp_path / "mine.py")


def test_the_papers_recipe_undoes_the_recommended_one_and_none_of_a_configs_own_choices():
    assert pdg_jax.load_config("demo", recipe="papers").to_dict() == pdg_jax.load_config("demo").to_dict()
    expected = pdg_jax.default_config("pldg")
    expected.model.pretrained = "auto"
    assert pdg_jax.load_config("custom:pldg", recipe="papers").to_dict() == expected.to_dict()
    assert pdg_jax.load_config("custom").train.warm_start
