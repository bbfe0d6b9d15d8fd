import pytest

from pdg_jax.files.paths import csv_between


@pytest.mark.parametrize(
    ("content", "ours"),
    [
        ("path,prediction,p_a,p_b,distance,unfamiliar,error\n1.png,a,0.75,0.25,3,False,\n2.png,,,,,,is empty\n", True),
        ("path,prediction,biopsy,p_a,p_b,error\n1.png,a,b,0.75,0.25,\n", False),
        ("path,prediction,p_a,p_b,p_value,error\n1.png,a,0.75,0.25,0.3,\n", False),
        ("path,prediction,p_a,p_b,weight_kg,error\n1.png,a,0.75,0.25,70,\n", False),
        ("path,prediction,p_a,p_b,error\n1.png,a,0.75,0.25,,ask again\n", False),
    ],
)
def test_only_a_table_with_exactly_our_columns_is_ours(tmp_path, content, ours):
    (tmp_path / "answers.csv").write_text(content)
    assert csv_between("path", "error")(tmp_path / "answers.csv") == ours
