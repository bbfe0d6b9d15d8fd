"""The selection rules and the tables, on runs whose numbers the tests make up."""

import json

import pytest

from pdg_jax.reporting.comparison import Comparison
from pdg_jax.reporting.sweep_sections import sweep_section
from pdg_jax.scoring.score_tables import Table
from pdg_jax.store.listing import write_listing
from tests.reporting.made_up import fake


def tables(root, rule, jobs):
    write_listing(root, rule, jobs, {})
    section = sweep_section(Comparison(root))
    return {item.name: item for item in section.items if isinstance(item, Table)}


def test_means_errors_differences_and_missing_runs(tmp_path):
    scores = {"erm": {"s": [0.6, 0.8], "t": [0.5, 0.5]}, "new": {"s": [0.7, 0.9], "t": [0.5, 0.7]}}
    scores["late"] = {"s": [0.4, None], "t": [None, None]}
    jobs = [
        fake(tmp_path, variant, name, seed, score=each[name][seed])
        for variant, each in scores.items()
        for name in "st"
        for seed in (0, 1)
    ]
    found = tables(tmp_path, "validation", jobs)
    assert found["targets"].rows == [
        ["erm", "70.0 ± 10.0", "50.0 ± 0.0", "60.0 ± 5.0"],
        ["new", "80.0 ± 10.0", "60.0 ± 10.0", "70.0 ± 10.0"],
        ["late", "40.0 *", "missing", "missing"],
    ]
    assert found["differences"].rows[0][:3] == ["new", "10.0", "-53.5 to 73.5"]
    assert found["cost"].rows[1][3:5] == ["2.5", "2.50"]
    assert len(found["missing"].rows) == 3


def test_source_validation_chooses_whatever_the_target_says(tmp_path):
    settings = [("1", 0.7, 0.9), ("2", 0.8, 0.3), ("3", 0.8, 0.6)]
    jobs = [fake(tmp_path, lr=lr, validation=validation, score=score) for lr, validation, score in settings]
    assert tables(tmp_path, "validation", jobs)["targets"].rows == [["erm", "30.0"]]


def test_leaving_one_out_chooses_the_setting_and_the_step(tmp_path):
    jobs = []
    for lr, own, a, b in [("1", [0.1, 0.2], [0.9, 0.5], [0.1, 0.6]), ("2", [0.3, 0.4], [0.6, 0.5], [0.6, 0.5])]:
        jobs.append(fake(tmp_path, lr=lr, logged={"target/t": own}))
        jobs += [
            fake(tmp_path, lr=lr, also=name, logged={f"target/{name}": each}) for name, each in (("a", a), ("b", b))
        ]
    found = tables(tmp_path, "leave_one_out", jobs)
    assert found["targets"].rows == [["erm", "30.0"]]
    assert found["chosen"].rows == [["erm", "t", "0", "optim.lr=2", "1"]]


def test_the_oracle_reads_the_last_step_only_and_every_table_says_oracle(tmp_path):
    settings = [("1", [0.1, 0.2], [0.99, 0.5]), ("2", [0.9, 0.4], [0.1, 0.6])]
    jobs = [fake(tmp_path, lr=lr, logged={"target/t": own, "oracle/t": seen}) for lr, own, seen in settings]
    found = tables(tmp_path, "oracle", jobs)
    assert found["targets"].rows == [["erm", "40.0"]]
    assert all("ORACLE" in table.caption for table in found.values())


def test_the_trap_curves_drop(tmp_path):
    jobs = [
        fake(tmp_path, f"erm {bias}", score=0.9 - bias / 4, curve=["erm", "data.trap_bias", bias])
        for bias in (0, 0.5, 1)
    ]
    assert tables(tmp_path, "validation", jobs)["drop"].rows == [["erm", "25.0"]]


@pytest.mark.parametrize(
    ("cell", "markdown", "latex"),
    [
        ("a_b & 5%", r"a_b \& 5%", r"a\_b \& 5\%"),
        ("<b>|\\x", r"\<b\>\|\\x", r"\textless{}b\textgreater{}\textbar{}\textbackslash{}x"),
    ],
)
def test_text_stays_text(cell, markdown, latex):
    table = Table("name", "caption", ["head"], [[cell]])
    assert f"| {markdown} |" in table.markdown()
    assert f"{latex} \\\\" in table.latex()


def test_each_setting_has_its_validation_score_and_each_axis_its_curve(tmp_path):
    jobs = [
        fake(tmp_path, lr=lr, seed=seed, validation=float(lr) + seed / 10) for lr in ("0.2", "0.6") for seed in (0, 1)
    ]
    jobs += [
        fake(tmp_path, f"{key}{at}", score=at / 10, curve=["c", f"method.{key}", at]) for key in "xy" for at in (1, 4)
    ]
    found = tables(tmp_path, "validation", jobs)
    assert found["settings"].rows == [["erm", "optim.lr=0.2", "25.0", "2"], ["erm", "optim.lr=0.6", "65.0", "2"]]
    assert found["drop-x"].rows == found["drop-y"].rows == [["c", "-30.0"]]


@pytest.mark.parametrize(
    ("options", "selected"),
    [
        ({}, True),
        ({"select": "last"}, False),
        ({"eval_every": 2}, False),
        ({"select": "last", "lr": "1"}, True),
        ({"select": "last", "average": "swad"}, True),
    ],
)
def test_a_caption_claims_selection_only_if_there_was_a_choice(tmp_path, options, selected):
    caption = tables(tmp_path, "validation", [fake(tmp_path, **options)])["targets"].caption
    assert ("selected on source validation" if selected else "at each run's last step") in caption


def test_a_benchmark_of_domainbeds_has_its_standard_error_and_says_so(tmp_path):
    jobs = [fake(tmp_path, seed=seed, score=score) for seed, score in enumerate((0.6, 0.7, 0.8))]
    # 10 / sqrt(3) from the sample's deviation, and 10 * sqrt(2) / 3 from the population's.
    assert tables(tmp_path, "validation", jobs)["targets"].rows == [["erm", "70.0 ± 5.8"]]
    for file in tmp_path.glob("*/config.json"):
        record = json.loads(file.read_text())
        file.write_text(json.dumps(record | {"data": record["data"] | {"benchmark": "pacs", "split": "domainbed"}}))
    table = tables(tmp_path, "validation", jobs)["targets"]
    assert table.rows == [["erm", "70.0 ± 4.7"]] and "DomainBed's formula" in table.caption
