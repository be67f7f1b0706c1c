"""The labels in a table of scans."""

import numpy as np
import pytest

from expkit import UsageError
from expkit.data.scans import labels, tables
from expkit.data.scans.cases import Case, Collection


@pytest.fixture
def read(tmp_path):
    def read(cells, missing=None):
        (tmp_path / "labels.csv").write_text("\n".join(["case,y", *(f"c{n},{cell}" for n, cell in enumerate(cells))]))
        return labels.read(tables.read(tmp_path / "labels.csv"), ["y"], range(len(cells)), missing)["y"]

    return read


@pytest.mark.parametrize(
    ("cells", "missing"), [([-2.5, -1, 0.3], None), ([2.5, -1.0, 0.3], None), ([2.5, -1, 0.3], [])]
)
def test_minus_one_among_measurements_is_a_number(read, cells, missing):
    label = read(cells, missing)
    np.testing.assert_array_equal(label.values, np.float32(cells))
    assert not label.facts(range(3))["missing"]


def test_minus_one_among_positive_measurements_needs_a_choice(read):
    with pytest.raises(UsageError, match=r"line 3 has '-1'.*dataset.nifti.missing"):
        read([61.5, -1, 40])
    np.testing.assert_array_equal(read([61.5, -1, 40], ["-1"]).values, [61.5, np.nan, 40])


def test_minus_one_among_classes_is_missing_and_counted_unless_it_must_be_one(read, caplog):
    assert read([0, -1, 1]).facts(range(3))["missing"] and "in 1 row(s)" in caplog.text
    for label, names, values in (
        (read([1, -1, ""]), ("-1", "1"), [1, 0, -1]),
        (read([0, -1, 1], []), ("-1", "0", "1"), [1, 0, 2]),
    ):
        assert (label.names, label.marked.tolist()) == (names, values)


def test_numbers_with_one_unit_are_numbers(read):
    np.testing.assert_array_equal(read(["1.5 ml", "NA", "3 ml"]).values, [1.5, np.nan, 3])
    with pytest.raises(UsageError, match="Use one unit"):
        read(["1.5 ml", "2 l"])


@pytest.mark.parametrize("heading", ["group", "Group ID", "patient_id", "Subject"])
def test_a_column_of_groups_is_no_label(tmp_path, heading):
    (tmp_path / "labels.csv").write_text(f"case,{heading},y\na,p1,0\nb,p1,1\nc,p2,0")
    sheet = tables.read(tmp_path / "labels.csv")
    joined = tables.joined(Collection(tmp_path, "subjects", [Case(name, ()) for name in "abc"], ()), sheet)
    assert [case.group for case in joined.cases] == ["p1", "p1", "p2"]
    assert tables.label_columns(sheet, names_rows=True) == ["y"]
