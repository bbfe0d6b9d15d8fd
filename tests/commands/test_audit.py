import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pdg_jax.main import main


def test_finds_each_planted_fault_and_says_what_to_do(tmp_path, capsys):
    rows = pd.DataFrame({"path": [f"{at}.png" for at in range(30)], "domain": np.repeat(list("abc"), 10), "group": ""})
    rows["label"], rows["split"] = ["ill"] * 9 + ["well"] * 20 + ["ill"], (["validation"] * 2 + ["train"] * 8) * 3
    for at, path in enumerate(rows["path"]):
        coarse = np.random.default_rng(at).integers(256, size=(12, 12, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((96, 96), Image.Resampling.BICUBIC).save(tmp_path / path)
    rows.loc[[0, 1, 2], "group"] = "patient"
    shutil.copy(tmp_path / "3.png", tmp_path / "23.png")
    Image.open(tmp_path / "14.png").resize((70, 70)).save(tmp_path / "10.png", "JPEG", quality=70)
    (tmp_path / "5.png").write_bytes(b"")
    rows.to_csv(tmp_path / "labels.csv")

    keys = [f"--config.data.path={tmp_path}/labels.csv", "--config.data.target=c"]
    assert main(["audit", "--config", "custom", *keys, "--out", str(tmp_path / "audit.json")]) == 0
    found = json.loads((tmp_path / "audit.json").read_text())
    assert found["counts"] == {"a": {"ill": 9, "well": 1}, "b": {"ill": 0, "well": 10}, "c": {"ill": 1, "well": 9}}
    assert {each["kind"]: each["count"] for each in found["findings"]} == {
        "unreadable": 1,
        "group_in_validation": 2,
        "duplicate_in_target": 1,
        "duplicate_across_domains": 2,
        "duplicate_across_labels": 2,
        "near_duplicate_in_validation": 1,
        "class_missing_from_domain": 1,
        "domain_predicts_label": 16,
    }
    assert found["domain_alone"]["accuracy"] == pytest.approx(28 / 30)
    printed = capsys.readouterr().out
    assert "2 of the 4 validation images share a group with training" in printed
    assert printed.count("What to do:") == 8
