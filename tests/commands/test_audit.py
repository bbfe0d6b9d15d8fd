import base64
import html
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom import uid

import pdg_jax
from pdg_jax.commands.audit import summary
from pdg_jax.data.images import decoding
from pdg_jax.main import main
from tests.scans import scan
from tests.support import picture, tiny_config

SCRIPT = "<script>alert(1)<"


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

    keys = [f"--config.data.path={tmp_path}/labels.csv", "--config.data.target=c", "--config.model.pretrained="]
    assert main(["audit", "--config", "custom", *keys, "--out", str(tmp_path / "audit.json")]) == 0
    found = json.loads((tmp_path / "audit.json").read_text())
    assert found["counts"] == {"a": {"ill": 9, "well": 1}, "b": {"ill": 0, "well": 10}, "c": {"ill": 1, "well": 9}}
    assert {each["kind"]: each["count"] for each in found["findings"]} == {
        "unreadable": 1,
        "leak_in_validation": 3,
        "leak_in_target": 1,
        "copies_across_labels": 2,
        "no_positive_class": 1,
        "class_missing_from_domain": 1,
        "class_not_validated": 1,
        "domain_predicts_label": 15,
    }
    assert found["domain_alone"]["accuracy"] == pytest.approx(28 / 30)
    printed = capsys.readouterr().out
    assert "3 of the 4 images of source validation are copies of, or share a patient" in printed
    assert printed.count("What to do:") == 6


def config_of(root, method, keys):
    return tiny_config(method, {"data.path": root, "data.target": "", "data.positive": "cat", **(keys or {})})


def audited(root, method="erm", keys=None, out=None):
    return pdg_jax.audit(config_of(root, method, keys), out)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for index in range(40):
        picture(root / ("north", "south")[index % 2] / ("cat", SCRIPT)[index // 2 % 2] / f"{index}.png", index)
    return root


def test_says_first_how_it_read_the_data_and_last_that_they_will_train(tree):
    found = audited(tree, "pldg", {"data.target": "south"})
    assert found["will_train"]
    assert found["reading"][-1] == (
        "Of 40 images, 16 train (north); 4 validate (north); 20 are held out and scored (south)."
    )
    assert summary(found).startswith("How the data were read:\n  " + found["reading"][0])
    assert summary(found).endswith("No findings. The data are ready to train.")


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("mldg", {"data.target": "south"}),
        ("erm", {"data.positive": "dog"}),
        ("coral", {"train.batch_size": 2}),
        ("coral", {"runtime.slice_size": 4}),
        ("erm", {"model.image_size": 13}),
        ("erm", {"model.pretrained": "weights.safetensors"}),
        ("erm", {"optim.lr": 0.0, "optim.head_lr": 0.0}),
        ("pldg", {"method.clusters": 99}),
        ("pldg", {"method.cluster_block": 9}),
    ],
)
def test_what_train_refuses_is_a_finding_in_the_same_words(tree, tmp_path, method, keys):
    found = audited(tree, method, keys)
    with pytest.raises(pdg_jax.UserError) as refusal:
        pdg_jax.train(config_of(tree, method, keys), tmp_path / "run")
    assert found["findings"][0]["message"] == f"train would stop: {refusal.value}"
    assert not found["will_train"]
    assert "train will refuse to start" in summary(found)


def test_weights_are_not_downloaded_and_that_is_said(tree):
    assert "example/absent is not downloaded yet" in summary(audited(tree, keys={"model.pretrained": "example/absent"}))


def test_what_decoding_guessed_or_dropped_is_a_finding(tree, tmp_path):
    folder, ramp = shutil.copytree(tree, tmp_path / "tree") / "north/cat", np.arange(16).reshape(4, 4)
    (folder / "frames.dcm").write_bytes(scan([ramp, ramp], NumberOfFrames=2))
    (folder / "tags.dcm").write_bytes(scan(ramp.T, WindowCenter=3, WindowWidth=0))
    (folder / "blank.dcm").write_bytes(scan(ramp, WindowCenter=900, WindowWidth=9))
    (folder / "IM0001").write_bytes(scan(ramp[::-1], syntax=uid.ImplicitVRLittleEndian, preamble=False))
    found = audited(tmp_path / "tree", keys={"data.frame": 1})
    assert {each["kind"]: [Path(name).stem for [name] in each["examples"]] for each in found["findings"]} == {
        "stretched": ["IM0001", "frames", "tags"],
        "anonymous_dicom": ["IM0001", "blank", "frames", "tags"],
        "several_frames": ["frames"],
        "faulty_tags": ["tags"],
        "blank": ["blank"],
    }
    assert "3 image(s) are stretched" in summary(found)


def test_data_with_no_readable_image_get_a_finding(tmp_path):
    for name in ("a/1.png", "b/2.png"):
        picture(tmp_path / name).write_bytes(b"")
    found = audited(tmp_path)
    assert (found["unreadable"], found["will_train"]) == (2, False)


def test_the_page_replaces_only_an_earlier_page(tree, tmp_path):
    for _ in range(2):
        assert audited(tree, out=tmp_path / "audit.json")["page"] == str(tmp_path / "audit.html")
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(pdg_jax.UserError, match="did not write"):
        audited(tree, out=tmp_path / "notes.json")
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_the_page_shows_each_domain_and_class_as_the_model_sees_it_and_copies_side_by_side(tree, tmp_path):
    root = shutil.copytree(tree, tmp_path / "tree")
    shutil.copy(root / "north/cat/0.png", root / "south/cat/copy.png")
    text = Path(audited(root)["page"]).read_text()
    assert SCRIPT not in text
    strips = [
        (html.unescape(caption), re.findall(r'title="(.*?)" src="data:image/png;base64,(.*?)"', body))
        for caption, body in re.findall(r"<figure>\n<figcaption>(.*?)</figcaption>(.*?)</figure>", text, re.DOTALL)
        if not caption.startswith("Typical training images")
    ]
    assert strips[0][0].startswith("2 identical files, in different")
    assert [Path(path).name for path, _ in strips[0][1]] == ["0.png", "copy.png"]
    assert [(caption.partition(":")[0], len(each)) for caption, each in strips[1:]] == [(SCRIPT, 8), ("cat", 8)] * 2
    for path, encoded in strips[-1][1]:
        shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))), int)
        np.testing.assert_array_equal(shown, decoding.load(path, 12))
