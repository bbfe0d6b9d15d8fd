"""The tutorial's config: a small ViT, trained from scratch on the images that draw_clinic.py draws."""

from pdg_jax import default_config


def get_config(method="erm"):
    config = default_config(method, recipe="recommended")
    config.data.path = "tutorial/clinic/labels.csv"
    config.data.domain_column = "site"
    config.data.target = "west"
    config.data.positive = "melanoma"
    config.data.augmentation = "gentle"
    config.train.metric = "auc"
    config.train.sensitivity = 0.9
    # For real images, replace these lines with: config.model.pretrained = "auto"
    config.model.image_size = 32
    config.train.steps = 600
    config.train.log_every = 100
    return config
