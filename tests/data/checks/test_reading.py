import numpy as np
import pandas as pd
import pytest

from pdg_jax.config import DataConfig
from pdg_jax.data.checks.reading import near_spellings, reading_remarks, several_findings
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.manifest import Manifest
from pdg_jax.data.splits import split_rows


def remarks(keys=None, **columns):
    columns = {name: np.resize(values, 60) for name, values in ({"label": ["a", "b"]} | columns).items()}
    manifest = Manifest.create(pd.DataFrame({"file": range(60)} | columns))
    parts = split_rows(manifest, DataConfig(**keys or {}), 0, np.arange(60).astype("S16"), np.ones(60, bool))
    return {each.kind: each.message for each in reading_remarks(Dataset(manifest, None, parts))}


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("label", ["01", "1"]),
        ("label", ["0.50", "0,5"]),
        ("label", ["benign", "benign."]),
        ("label", ["No DR", "no_dr"]),
        ("domain", ["St Mary", "St. Mary"]),
        ("domain", ["site01", "site1"]),
        ("group", ["007", "7"]),
        ("group", ["1,200", "1200"]),
    ],
)
def test_names_that_nearly_agree_are_a_finding(role, names):
    assert [each.examples for each in near_spellings([*names, "other", ""], role)] == [[sorted(names)]]


@pytest.mark.parametrize("role", ["label", "group"])
def test_names_that_truly_differ_are_none(role):
    assert not list(near_spellings(["1", "-1", "10", "1.5", "15", "1.05", "1-23", "12-3", "123", "p10", "p1"], role))


@pytest.mark.parametrize(
    ("label", "separator"),
    [
        *(("Edema|Nodule", "|"), ("rash; scar", ";"), ("mass, cyst", ","), ("['mass', 'edema']", ",")),
        *(("Mass+Edema", "+"), ("mass/edema", "/"), ("mass and edema", " and "), ("mass edema", " ")),
        *(("no mass", None), ("tench, Tinca tinca", None), ("3+4", None), ("N/A", None)),
    ],
)
def test_several_findings_in_a_cell_are_named_with_their_separator(label, separator):
    found = list(several_findings(["mass", "edema", label]))
    assert [f"separator {separator!r}" in each.message for each in found] == [True] * bool(separator)


@pytest.mark.parametrize(
    ("keys", "columns", "kind", "words"),
    [
        ({}, {"domain": np.arange(60) // 4}, "no_validation", "only 2 image(s)"),
        ({}, {"group": ["p", "p", "q", "q"]}, "no_validation", "too large"),
        ({"validation_fraction": 0}, {}, "no_validation", "validation_fraction is 0"),
        ({}, {"domain": np.maximum(np.arange(60) // 2, 2)}, "little_validation", "Only 2 of the 60"),
        ({}, {"label": ["a"] * 59 + ["b"]}, "class_not_validated", "class b"),
        ({"split": "domainbed"}, {"group": ["", "", "p"]}, "left_out_of_validation", "neither train nor"),
        ({}, {"domain": ["a", "a", "test", "test"]}, "split_as_domain", "test"),
        ({}, {"label": ["cat", "dog", "Test"]}, "split_as_class", "Test"),
        ({}, {"label": ["cat", "dog", "#N/A"]}, "odd_label", "#N/A"),
        ({}, {"label": ["0", "1", "1?"]}, "odd_label", "1?"),
        ({}, {"group": ["nan", "1.2E+11", *map(str, range(28))]}, "odd_group", "'nan', '1.2E+11'"),
    ],
)
def test_findings(keys, columns, kind, words):
    found = remarks(keys, **columns)
    assert list(found) == [kind]
    assert words in found[kind]


def test_sound_data_have_none():
    assert not remarks({"target": "test"}, label=["None", "train"], domain=["NA", "NA", "test", "test"])
