import pytest

import pdg_jax
from pdg_jax.config import AUTO, DataConfig, RuntimeConfig
from pdg_jax.runs.config_files import reading_settings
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


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("data.label_colum", "Unknown config key 'data.label_colum'. Did you mean data.label_column"),
        ("runtime.precison", "Unknown config key 'runtime.precison'. Did you mean runtime.precision"),
        ("encoding", "Unknown config key 'encoding'. Did you mean data.encoding"),
        ("data.qqq", "Unknown config key 'data.qqq'. The nearest are"),
        ("data.infer_roles", "Unknown config key 'data.infer_roles'."),
        ("optim.lr", "A trained model cannot take optim.lr."),
        ("data.target", "A trained model cannot take data.target."),
        ("method.prompt_length", "A trained model cannot take method.prompt_length."),
    ],
)
def test_a_trained_model_refuses_a_wrong_key_without_listing_all_the_others(key, words):
    with pytest.raises(pdg_jax.UserError) as refusal:
        reading_settings(DataConfig(), {key: "1"}, RuntimeConfig())
    assert str(refusal.value).startswith(words)
    assert len(str(refusal.value)) < 160


def test_a_trained_model_takes_the_keys_for_reading_and_the_runtime():
    data, runtime = reading_settings(DataConfig(), {"data.frame": "2", "runtime.remat": "true"}, RuntimeConfig())
    assert (data.frame, runtime.remat) == (2, True)
