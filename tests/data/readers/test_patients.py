import re
import shlex

import pandas as pd
import pydicom
import pytest

from pdg_jax.config import DataConfig
from pdg_jax.data.manifest import ReaderLog
from pdg_jax.data.readers.sources import open_source, read_manifest
from pdg_jax.data.readers.synthetic import shapes_folder

# Twelve patients, with two images each.
PATIENTS = [index // 2 for index in range(24)]


def files(root, form):
    names = [
        form.format(p=p, i=i, k=i % 2, c="xy"[p % 2], n=p // 2, side=("left", "right")[i % 2])
        for i, p in enumerate(PATIENTS)
    ]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return names


def table(root, form="{i}.png", name="t.csv", **columns):
    rows = pd.DataFrame({"path": files(root, form), "label": ["xy"[p % 2] for p in PATIENTS]} | columns)
    rows.to_parquet(root / name) if name.endswith("parquet") else rows.to_csv(root / name, index=False)
    return root / name


def read(path, **keys):
    return read_manifest(DataConfig(path=str(path), **keys))


def sizes(rows):
    return rows["group"][rows["group"] != ""].value_counts().tolist()


def questions(manifest):
    return [each for each in manifest.findings if each.outcome == "question"]


def answers(question):
    """The settings that it names."""
    found = re.findall(r"data\.(\w+)=('[^']*'|\S*[^\s.;,])", question.advice)
    return [{key: shlex.split(text)[0]} for key, text in found]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize(
    "heading",
    [
        *("Patient ID", "subject_id", "PatientID", "MRN", "lesion_id", "slide", "Patient #"),
        *("id_patient", "ID Patient", "patient_ref", "patient_pseudonym", "PatientSID"),
    ],
)
def test_a_usual_heading_gives_the_group(tmp_path, name, heading):
    path = table(tmp_path, name=name, **{heading: PATIENTS})
    assert (read(path).rows["group"].tolist(), read(path).findings) == (list(map(str, PATIENTS)), ())
    assert sizes(read(path, group_column="").rows) == sizes(read(path, infer_roles=False).rows) == []
    assert [repr(heading) in each.note for each in read(path, group_column="").findings] == [True]


def test_patients_win_over_a_group_column_of_categories(tmp_path):
    path = table(tmp_path, group=["case"] * 12 + ["control"] * 12, patient_id=PATIENTS)
    assert (sizes(read(path).rows), [each.outcome for each in read(path).findings]) == ([2] * 12, ["mended"])
    assert sizes(read(path, infer_roles=False).rows) == [12, 12]


def test_other_columns_that_repeat_raise_no_question(tmp_path):
    path = table(tmp_path, patient_age=PATIENTS, class_id=PATIENTS, image_id=range(24), scanner_id=[1, 2] * 12)
    assert read(path).findings == ()


def test_a_suggested_pattern_names_no_patient_and_fits_new_ones(tmp_path):
    path = table(tmp_path, "{c}/Smith_{side}/{i}.png")
    (question,) = questions(read(path))
    pattern = answers(question)[0]["group_pattern"]
    assert "Smith" not in pattern and re.search(pattern, "new/x/Jones/0.png")[1] == "Jones"
    assert sizes(read(path, group_pattern=pattern).rows) == [12, 12]


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("form", ["{c}/{0}_{i:03}.png", "{c}/scan-{0}-{i}.png", "{1}/{c}/{i}.png"])
def test_a_split_in_names_or_short_folders_is_followed(tmp_path, form, listed):
    splits = [("train", "imagesTr")] * 16 + [("test", "imagesTs")] * 8
    names = [files(tmp_path, form.format(*each, c="xy"[i % 2], i=i))[0] for i, each in enumerate(splits)]
    pd.DataFrame({"path": names, "label": list("xy" * 12)}).to_csv(tmp_path / "t.csv", index=False)
    path = tmp_path / "t.csv" if listed else tmp_path
    found = read(path)
    tests = {str(tmp_path / name) for name in names[16:]}
    assert (set(found.rows["file"][found.rows["split"] == "test"]), found.findings) == (tests, ())
    assert set(read(path, infer_roles=False).rows["split"]) == {""}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"lesion_id": "a b c d", "patient_id": "1 1 2 2"}, "1,1,2,2"),
        ({"lesion_id": "a a 1 1", "patient_id": "1 NA unknown -"}, "1,1,lesion_id 1,lesion_id 1"),
        ({"patient_id": "7 7 8 8", "lesion_no": "1 2 1 2"}, "7,7,8,8"),
        ({"patient_id": "1 2 3 4 5 6 7 8 9 10 11 12", "lesion_id": "a a b c d e f g h i j k"}, "1,2,3,4"),
        ({"group": "a b c d", "patient_id": "1 1 2 2"}, "1,1,2,2"),
        ({"group": "f f f g", "patient_id": "1 1 2 3"}, "f,f,f,g"),
        ({"slide_id": "1 2 3 4", "lesion_id": "a a b b"}, "1,1,3,3"),
        ({"group": "NA #N/A None 7"}, ",,,7"),
    ],
)
def test_the_widest_id_is_the_group(tmp_path, columns, expected):
    path = table(tmp_path, **{heading: (cells.split() * 6)[:24] for heading, cells in columns.items()})
    assert ",".join(read(path).rows["group"][:4]) == expected


@pytest.mark.parametrize(
    "form",
    [
        "{c}/patient{p}/{i}.png",
        "a/{c}/{p}/{i}.png",
        "{c}/{p}/{i}.png",
        "{c}/subject_{p}_{k}.png",
        "sub-{p}/{c}/{i}.png",
        "train/{c}/Patient {p}/study{k}/1.png",
    ],
)
@pytest.mark.parametrize("listed", [False, True])
def test_a_folder_or_a_name_gives_the_group(tmp_path, form, listed):
    path = table(tmp_path, form)
    found = read(path if listed else tmp_path)
    assert (found.classes, sizes(found.rows), questions(found)) == (("x", "y"), [2] * 12, [])


def test_folders_of_one_name_in_two_classes_are_tied(tmp_path):
    assert sizes(read(table(tmp_path, "{c}/{n}/{i}.png")).rows) == [4] * 6


@pytest.mark.parametrize(
    ("form", "columns", "listed", "expected"),
    [
        ("{i}.png", {"case_id": PATIENTS}, True, [2] * 12),
        *(
            ("{i}.png", {heading: PATIENTS}, True, [2] * 12)
            for heading in ("pat", "anon_id", "pseudo_id", "empi_anon", "eid", "RID", "mouse_id", "Patient Study")
        ),
        *(
            ("{c}/" + name, {}, False, [2] * 12)
            for name in (
                "{c}-{p:07}-{k}.png",
                "OAS1_{p:04}_MR1_mpr-{k}_1.png",
                "SOB_B_A-14-{p}AB-40-00{k}.png",
                "LIDC-IDRI-{p:04}_slice{k}.png",
                "BraTS20_Training_{p:03}_slice_{k}.png",
                "ADNI_002_S_{p:04}_slice{k}.png",
                "C{p}P61ThinF_x_cell_{k}.png",
                "{p} ({k}).png",
            )
        ),
        ("{c}/{p}_{side}.jpeg", {}, False, [2] * 12),
        ("case{p}/{i}.png", {}, True, [2] * 12),
        ("images/{p}_{k}.png", {}, True, [2] * 12),
        ("scans/10{p}/{k}.png", {}, True, [2] * 12),
        ("a{k}/{c}/batch{k}/{i}.png", {}, False, [12, 12]),
    ],
)
def test_a_likely_id_is_a_question_that_either_key_settles(tmp_path, form, columns, listed, expected):
    path = table(tmp_path, form, **columns)
    path = path if listed else tmp_path
    *_, question = questions(read(path))
    yes, no = (read(path, **keys) for keys in answers(question))
    assert (sizes(yes.rows), sizes(no.rows), questions(yes), questions(no)) == (expected, [], [], [])


@pytest.mark.parametrize(
    ("form", "key"),
    [
        ("{c}/p{p}x/{i}.png", None),
        ("{c}/case{n}/{i}.png", "class/group"),
        ("a{k}/patient{p}/{c}/{i}.png", "domain/group/class"),
        ("10{p}/{side}/{i}.png", "group/class"),
        ("H10{p}A/{side}/{i}.png", "group/class"),
    ],
)
def test_patients_never_become_classes_or_domains_in_silence(tmp_path, form, key):
    files(tmp_path, form)
    found = read(tmp_path)
    assert [answers(each)[0] for each in questions(found)[:1]] == ([{"levels": key}] if key else [])
    assert len((read(tmp_path, levels=key) if key else found).classes) == 2


@pytest.mark.parametrize(
    "form",
    [
        "pic_{i:03}.jpg",
        "n021034{p:02}_{i}-1.png",
        "ISIC_00243{i:02}.jpg",
        "{i}.png",
        "train{i}_{k}.png",
        "2008_{i:06}.jpg",
        "IMG_202001{p:02}_{i}.jpg",
        "{n}-{k}.png",
        "IMG_{i:04}.jpg",
        "{c}.{i}.jpg",
        "{c}_{i:03}.png",
        "image ({i}).png",
        "2020-01-{p:02}_{k}.jpg",
        "2020-{p:02}-05 12.30.{i:02}.jpg",
    ],
)
def test_ordinary_names_raise_no_question(tmp_path, form):
    files(tmp_path, "{c}/" + form)
    assert (sizes(read(tmp_path).rows), read(tmp_path).findings) == ([], ())


def test_a_pattern_gives_its_first_group_or_its_whole_match(tmp_path):
    path = table(tmp_path, "{c}/k{p}v{k}.png")
    assert read(path, group_pattern=r"k(\d+)").rows["group"].tolist() == list(map(str, PATIENTS))
    assert sizes(read(tmp_path, group_pattern=r"k\d+").rows) == [2] * 12
    assert [each.kind for each in questions(read(path, group_pattern="absent"))] == ["pattern_matches_nothing"]


@pytest.mark.parametrize(
    ("patient", "expected", "noted"),
    [("Q{p}", [2] * 12, False), ("0", [], True), ("Anonymous", [], True), ("", [], True)],
)
def test_dicom_headers_give_the_group_unless_they_are_anonymised(tmp_path, patient, expected, noted):
    path = table(tmp_path, "{c}/{i}.dcm")
    rows = pd.read_csv(path)
    for name, number in zip(rows["path"], PATIENTS, strict=True):
        header = pydicom.Dataset()
        header.SOPClassUID, header.PatientID = pydicom.uid.SecondaryCaptureImageStorage, patient.format(p=number)
        header.save_as(tmp_path / name, implicit_vr=True, little_endian=True)
    inside = rows.assign(image=[(tmp_path / name).read_bytes() for name in rows["path"]]).drop(columns="path")
    inside.to_parquet(tmp_path / ".inside.parquet")
    for found in map(read, (tmp_path, path, tmp_path / ".inside.parquet")):
        assert (sizes(found.rows), any(each.note for each in found.findings)) == (expected, noted)
    assert sizes(open_source(DataConfig(path=str(tmp_path))).groups(ReaderLog())) == expected


@pytest.mark.parametrize(
    ("form", "columns"),
    [("{i}.png", {"patient_id": PATIENTS, "Hospital": ["north", "south"] * 12}), ("{side}/patient{p}/1.png", {})],
)
def test_predict_asks_before_it_pools_two_sites_patients(tmp_path, form, columns):
    path, log = str(table(tmp_path, form, **columns)), ReaderLog()
    open_source(DataConfig(path=path)).groups(log)
    (question,) = questions(log)
    for keys, count in zip(answers(question), (24, 12), strict=True):
        log = ReaderLog()
        members = open_source(DataConfig(path=path, **keys)).groups(log)
        assert (len(members.drop_duplicates()), questions(log)) == (count, [])


def test_drawn_data_are_made_again_if_some_were_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("PDG_JAX_CACHE", str(tmp_path))
    next(shapes_folder("shapes:1").rglob("*.png")).unlink()
    assert len(read("synthetic:shapes:1").rows) == 16
