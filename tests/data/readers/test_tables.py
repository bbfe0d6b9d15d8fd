import openpyxl
import pandas as pd
import pytest

from pdg_jax import UserError
from pdg_jax.config import DataConfig
from pdg_jax.data.readers.sources import read_manifest

CLEAN = "path,label,domain,group\nimages/a.png,benign,NA,007\nimages/b.png,None,NA,7\nimages/c.png,benign,east,\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "abc":
        (tmp_path / f"images/{name}.png").touch()

    def reader(content, name="labels.csv", **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(DataConfig(path=str(tmp_path / name), **keys))

    return reader


def assert_clean(found):
    assert [file[-12:] for file in found.rows["file"]] == ["images/a.png", "images/b.png", "images/c.png"]
    columns = found.rows[["label", "domain", "group"]].to_numpy().tolist()
    assert columns == [["benign", "NA", "007"], ["None", "NA", "7"], ["benign", "east", ""]]


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "trailing columns": CLEAN.replace("\n", ",,\n"),
    "title": "Lesions, 2024\n\n" + CLEAN,
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "header spelling": CLEAN.replace("label", "Label "),
    "spaces": CLEAN.replace(",benign,NA", ", benign ,NA"),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "whole floats": CLEAN.replace(",7\n", ",7.0\n"),
    "backslashes": CLEAN.replace("/", "\\"),
    "no extensions": CLEAN.replace(".png", ""),
    "letter case of paths": CLEAN.replace("images/a.png", "Images/A.PNG"),
    "a repeated row": CLEAN + "images/a.png,benign,NA,007\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_as_people_save_it(read, variant):
    assert_clean(read(VARIANTS[variant]))


def test_workbooks(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("cases")
    for row in ["A title", "", *CLEAN.splitlines()]:
        sheet.append([7 if cell == "7" else cell for cell in row.split(",")])
    book.save(tmp_path / "labels.xlsx")
    assert_clean(read(None, "labels.xlsx"))
    book.copy_worksheet(sheet)
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(UserError, match=r"'cases Copy'.*data\.sheet"):
        read(None, "labels.xlsx")
    assert_clean(read(None, "labels.xlsx", sheet="cases"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_then_read(read, encoding):
    raw = CLEAN.replace("east", "Z\u00fcrich").encode(encoding)
    with pytest.raises(UserError, match=r"data\.encoding"):
        read(raw)
    assert read(raw, encoding=encoding).domains == ("NA", "Z\u00fcrich")


def test_labels_in_other_spellings_are_one_class(read):
    assert read("path,label\nimages/a,1\nimages/b,1.0\nimages/c,0\n").classes == ("0", "1")
    assert read("path,label\nimages/a,benign\nimages/b, Benign\nimages/c,benign\n").classes == ("benign",)


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CLEAN.replace("b.png", "z.png").replace("c.png", "y.png"), {}, r"(?s)row 3: images/z\.png.*row 4"),
        (CLEAN.replace("None", ""), {}, r"(?s)blank label.*row 3"),
        (CLEAN + "images/a.png,None,NA,007\n", {}, r"(?s)another label.*row 2.*row 5"),
        (CLEAN.replace("label,domain", "Label,LABEL"), {}, r"could each be.*data\.label_column"),
        (CLEAN, {"label_column": "lable"}, "Did you mean label"),
        (CLEAN, {"group_column": "patient"}, r"data\.group_column"),
        (CLEAN, {"label_map": ("benign=0",)}, r"(?s)label_map lacks \(None\).*row 3"),
        (CLEAN.replace("group", "split"), {}, r"(?s)train, validation or test.*row 2"),
        (CLEAN + "images/a.png,benign,NA,007,more\n", {}, r"(?s)more cells.*row 5"),
        ("", {}, "is empty"),
        ("path,label\n", {}, "no rows"),
    ],
)
def test_refusals(read, content, keys, message):
    with pytest.raises(UserError, match=message):
        read(content, **keys)


def test_a_label_map_merges_and_drops(read):
    found = read("path,label\nimages/a,MM\nimages/b,melanoma\nimages/c,unsure\n", label_map=("mm=melanoma", "unsure="))
    assert found.rows["label"].tolist() == ["melanoma"] * 2


def test_one_hot_columns(read):
    table = "image,MEL,NV,BKL\na,1.0,0.0,0.0\nb,0.0,1.0,0.0\nc,0.0,0.0,1.0\n"
    keys = {"path_column": "image", "image_folder": "images"}
    mapped = read(table, label_map=("MEL=melanoma", "NV=benign", "BKL=benign"), **keys)
    assert mapped.rows["label"].tolist() == ["melanoma", "benign", "benign"]
    assert read(table, label_column="MEL,NV,BKL", **keys).rows["label"].tolist() == ["MEL", "NV", "BKL"]
    with pytest.raises(UserError, match=r"(?s)exactly one.*row 4"):
        read(table, label_map=("MEL=melanoma", "NV=benign"), **keys)


@pytest.mark.parametrize("last", ['"', '"\n'])
def test_one_row_too_many_is_refused_before_parsing(read, last):
    with pytest.raises(UserError, match="limit of 2,000,000"):
        read("path,label\n" + '"\n' * 2_000_000 + last)


def test_a_column_of_ids_as_labels_is_refused(read):
    with pytest.raises(UserError, match="limit is 10,000"):
        read(pd.DataFrame({"path": "a", "label": range(10_001)}).to_csv())


@pytest.mark.parametrize(
    ("header", "keys", "warned"),
    [
        ("domain,Patient ID", {}, ["data.group_column"]),
        ("Site,lesion_id", {}, ["data.group_column", "data.domain_column"]),
        ("site,patient", {"domain_column": "site", "group_column": ""}, []),
        ("domain,patient", {"group_column": "patient"}, []),
        ("anatom_site,patient_age", {}, []),
    ],
)
def test_an_unread_column_that_looks_like_patients_or_sites_is_remarked_on(read, header, keys, warned):
    advice = " ".join(each.advice for each in read(CLEAN.replace("domain,group", header), **keys).remarks)
    assert [word for word in advice.split() if word.startswith("data.")] == warned
