import pandas as pd
import pytest

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.positive import group_rule, positive_indices


@pytest.mark.parametrize(
    ("classes", "positive"),
    [
        (("cancer", "healthy"), ()),
        (("melanoma", "nevus"), ()),
        (("1", "2"), ()),
        (("0", "1", "2"), ()),
        (("0", "1"), (1,)),
        (("Abnormal", "Normal"), (0,)),
        (("no_tumour", "tumour"), (1,)),
        (("Melanoma", "No melanoma"), (0,)),
        (("healthy", "non-healthy"), ()),
        (("normal", "not_normal"), ()),
    ],
)
def test_the_positive_class_is_known_only_where_the_names_settle_it(classes, positive):
    assert positive_indices("", classes) == positive


@pytest.mark.parametrize(
    ("labels", "keys", "rule"),
    [
        ("aabb", {"positive": "a"}, "mean"),
        ("abbb", {"positive": "a"}, "worst"),
        ("abbb", {"classes": "b,a"}, "worst"),
        ("abbb", {}, "none"),
        ("abbb", {"positive": "a", "group_rule": "mean"}, "mean"),
    ],
)
def test_a_group_with_mixed_labels_counts_as_its_worst_image_if_that_is_known(labels, keys, rule):
    manifest = Manifest.create(pd.DataFrame({"file": range(4), "label": list(labels), "group": list("ppqq")}))
    assert group_rule(DataConfig(**keys), manifest) == rule
