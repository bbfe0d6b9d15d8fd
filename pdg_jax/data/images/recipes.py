"""The decoder's recipe that a config asks for."""

from pdg_jax.config import AUTO, DataConfig
from pdg_jax.data.images.decoding import EACH_IMAGE, Recipe, parse_range
from pdg_jax.errors import UserError


def recipe_of(config: DataConfig) -> Recipe:
    """Until `data.grey_range=auto` is fitted, each image is stretched alone."""
    grey_range = EACH_IMAGE if config.grey_range == "auto" else config.grey_range.strip("()[] ").replace(" ", "")
    try:
        if grey_range != EACH_IMAGE:
            parse_range(grey_range)
    except ValueError as error:
        raise UserError(
            f"data.grey_range takes auto, {EACH_IMAGE}, or the values that become black and white, the lower first, "
            f"as in 0,4095. It is {config.grey_range!r}."
        ) from error
    preprocess = "none" if str(config.preprocess) == "auto" else config.preprocess
    frame = None if config.frame == AUTO else config.frame
    return Recipe(preprocess, grey_range, frame, config.draft_decoder)
