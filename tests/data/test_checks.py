import re

import numpy as np
import pandas as pd
import pytest

from pdg_jax.config import DataConfig
from pdg_jax.data.checks import multi_label_classes, near_spellings, reading_findings
from pdg_jax.data.dataset import Dataset
from pdg_jax.data.manifest import Manifest, ReaderLog
from pdg_jax.data.readers.labels import mapped
from pdg_jax.data.splits import split_rows


def remarks(keys=None, **columns):
    columns = {name: np.resize(values, 60) for name, values in ({"label": ["a", "b"]} | columns).items()}
    manifest, config = Manifest.create(pd.DataFrame({"file": range(60)} | columns)), DataConfig(**keys or {})
    parts = split_rows(manifest, config, 0, np.arange(60).astype("S16"), np.ones(60, bool))
    return {each.kind: each for each in reading_findings(Dataset(manifest, None, parts, config=config))}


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
        *(("no mass", None), ("tench, Tinca tinca", None), ("3+4", None), ("mass+C", None), ("N/A", None)),
    ],
)
def test_several_findings_in_a_cell_are_named_with_their_separator(label, separator):
    found = list(multi_label_classes(["mass", "edema", label]))
    assert [f"separator {separator!r}" in each.message for each in found] == [True] * bool(separator)


@pytest.mark.parametrize(
    ("keys", "columns", "kind", "words"),
    [
        ({}, {"domain": np.arange(60) // 4}, "no_validation", "only 2 image(s)"),
        ({}, {"group": ["p", "p", "q", "q"]}, "no_validation", "too large"),
        ({"validation_fraction": 0}, {}, "no_validation", "validation_fraction is 0"),
        ({}, {"domain": np.maximum(np.arange(60) // 2, 2)}, "little_validation", "Only 2 of the 60"),
        ({}, {"label": ["a"] * 59 + ["b"]}, "class_not_validated", "class b"),
        ({}, {"domain": ["a", "a", "test", "test"]}, "split_as_domain", "test"),
        ({}, {"label": ["cat", "dog", "Test"]}, "split_as_class", "Test"),
        ({}, {"label": ["cat", "dog", "#N/A"]}, "odd_label", "#N/A"),
        ({}, {"label": ["0", "1", "1?"]}, "odd_label", "1?"),
        ({}, {"label": ["0", "1", "1a"]}, "odd_label", "1a"),
        ({}, {"group": ["1.2E+11", *map(str, range(29))]}, "shortened_ids", "'1.2E+11'"),
    ],
)
def test_findings(keys, columns, kind, words):
    found = remarks(keys, **columns)
    assert list(found) == [kind]
    assert words in found[kind].message
    assert found[kind].note or found[kind].outcome == "question"
    assert all(each.outcome != "question" for each in remarks(keys | {"infer_roles": False}, **columns).values())


@pytest.mark.parametrize("labels", ["1 2 3 4a 4b 5", "T1 T1+C T2"])
def test_lettered_grades_and_contrast_scans_are_clean_labels(labels):
    assert not remarks({}, label=labels.split())


@pytest.mark.parametrize(
    ("keys", "columns"),
    [
        ({}, {"label": ["01", "1", "2"]}),
        ({}, {"label": ["mass", "edema", "mass|edema"]}),
        ({}, {"label": ["cat", "dog", "Test"]}),
        ({}, {"label": ["0", "1", "1?"]}),
        ({}, {"domain": ["a", "a", "test", "test"]}),
        ({"target": "St Mary"}, {"domain": np.repeat(["St Mary", "St. Mary", "b"], 20)}),
    ],
)
def test_each_key_that_a_question_names_settles_it(keys, columns):
    (question,) = remarks(keys, **columns).values()
    answers = re.findall(r"data\.(\w+)=('[^']*'|\S*[^\s.;])", question.advice)
    assert question.outcome == "question" and answers
    for key, text in answers:
        answer, changed = {key: text.strip("'")}, dict(columns)
        if key == "label_map":
            answer = {key: tuple(answer[key].split(","))}
            rows = pd.DataFrame(columns)
            changed = {"label": mapped(rows, answer[key], "", rows["label"], ReaderLog())["label"].tolist()}
        assert all(each.outcome != "question" for each in remarks(keys | answer, **changed).values())


def test_sound_data_have_none():
    assert not remarks({"target": "test"}, label=["None", "train"], domain=["NA", "NA", "test", "test"])
