import numpy as np
import pandas as pd
import pytest

from pdg_jax.scoring.folds import draw_folds, out_of_fold, rarest_class_strata

GROUPS = np.random.default_rng(0).permutation(np.repeat(np.arange(40), 3))


@pytest.mark.parametrize("seed", [None, 0])
def test_folds_keep_groups_whole_and_spread_a_rare_class(seed):
    labels = (GROUPS % 8 == 0).astype(int)
    folds = draw_folds(labels, GROUPS, 5, seed)
    assert pd.Series(folds).groupby(GROUPS).nunique().max() == 1
    assert np.bincount(folds, labels).tolist() == [3] * 5
    found = out_of_fold(lambda fitted, held_out: held_out + np.isin(held_out, fitted), folds)
    assert found.tolist() == list(range(120))


def test_a_rare_class_is_spread_even_if_it_is_only_a_groups_last_image():
    labels = ((GROUPS < 25) & (GROUPS % 5 == 0) & ~pd.Series(GROUPS).duplicated(keep="last")).to_numpy(int)
    assert np.bincount(draw_folds(rarest_class_strata(labels, GROUPS), GROUPS), labels).tolist() == [1] * 5
