import numpy as np
import pandas as pd
import pytest

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.splits import domainbed_order, split_rows
from pdg_jax.errors import UserError
from pdg_jax.inference.assessment import joined


def table(count, seed=0, **columns):
    rng = np.random.default_rng(seed)
    drawn = {"label": rng.choice(["x", "y"], count, p=[0.8, 0.2]), "domain": rng.choice(["a", "b", "c"], count)}
    return pd.DataFrame({"file": range(count)} | drawn | columns)


def split(rows, seed=0, digests=None, **keys):
    digests = np.asarray(rows.index if digests is None else digests).astype("S16")
    return split_rows(Manifest.create(rows), DataConfig(**keys), seed, digests, np.ones(len(rows), bool))


@pytest.mark.parametrize(
    ("seed", "domain", "order"), [(0, 0, "2381450967"), (0, 1, "5037861294"), (1, 0, "3790542861")]
)
def test_domainbeds_permutations(seed, domain, order):
    assert "".join(map(str, domainbed_order(seed, domain, 10))) == order


def test_domainbeds_roles():
    parts = split(table(20, domain=["a"] * 10 + ["b"] * 10), split="domainbed", target="b", target_part="in")
    assert parts.validation["a"].tolist() == [2, 3]
    assert parts.train["a"].tolist() == [0, 1, 4, 5, 6, 7, 8, 9]
    assert parts.oracle["b"].tolist() == [10, 15]
    assert parts.targets["b"].tolist() == [11, 12, 13, 14, 16, 17, 18, 19]


@pytest.mark.parametrize("kind", ["stratified", "domainbed"])
@pytest.mark.parametrize("seed", range(4))
def test_groups_and_copies_stay_on_one_side(kind, seed):
    rng = np.random.default_rng(seed)
    groups, digests = (
        np.where(rng.random(900) < 0.5, "", rng.integers(300, size=900).astype(str)),
        rng.integers(3000, size=900),
    )
    parts = split(table(900, seed, group=groups), seed, digests, split=kind)
    train, validation = joined(parts.train), joined(parts.validation)
    assert len(validation) > 50
    assert set(groups[train]) & set(groups[validation]) == {""}
    assert not set(digests[train]) & set(digests[validation])


def test_each_domain_and_class_gives_its_share():
    rows = table(3000)
    chosen = rows.index.isin(joined(split(rows).validation))
    np.testing.assert_allclose(pd.Series(chosen).groupby([rows["domain"], rows["label"]]).mean(), 0.2, atol=0.005)
    assert not np.array_equal(joined(split(rows, 1).validation), np.flatnonzero(chosen))


def test_a_supplied_split_is_followed_unless_overruled():
    rows = table(300, domain="a", split=["train"] * 200 + ["validation"] * 10 + ["test"] * 90)
    assert split(rows).validation["a"].tolist() == list(range(200, 210))
    assert split(rows).targets["a:test"].tolist() == list(range(210, 300))
    assert len(split(rows, split="stratified").validation["a"]) == pytest.approx(42, abs=1)


def test_a_target_in_data_of_one_domain_says_how_they_were_read():
    with pytest.raises(UserError, match=r"one domain, with the classes x, y\..*data.domain_column.*data.levels"):
        split(table(30).drop(columns="domain"), target="west")


def test_a_whole_domain_can_validate():
    parts = split(table(90), target="c", validation_domains="b")
    assert (list(parts.train), list(parts.validation), list(parts.targets)) == (["a"], ["b"], ["c"])
