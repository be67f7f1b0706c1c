"""`dataset.table`."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import tensorflow as tf

from expkit import UsageError
from expkit.data import table
from expkit.data.parts import Selection

CLEAN = "Size m²,city,zip,price\n1200.5,Köln,01067,10.25\n,Bonn,53111,20\n30,Köln,01067,30.5\n-4,,53111,40\n"


@pytest.fixture
def read(tmp_path):
    def read(content, target="price", name="rows.csv", encoding="utf-8", **options):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return table(tmp_path / name, target, **{"validation_fraction": 0, **options})

    return read


def columns(source):
    return {name: values.numpy().tolist() for name, values in source.load(tf.range(source.info.examples)).items()}


def facts(source):
    return {column["name"]: column for column in source.info.facts["table"]["columns"]}


def numbered(count, row):
    return "\n".join(map(row, range(count)))


def test_columns_keep_their_raw_values(read):
    source = read(CLEAN)
    found = columns(source)
    np.testing.assert_array_equal(found.pop("size_m2"), [1200.5, np.nan, 30, -4])
    assert found == {
        "city": ["Köln".encode(), b"Bonn", "Köln".encode(), b""],
        "zip": [b"01067", b"53111", b"01067", b"53111"],
        "label": [10.25, 20, 30.5, 40],
    }
    size = facts(source)["size_m2"]
    assert (size["mean"], size["deviation"]) == pytest.approx((np.mean([1200.5, 30, -4]), np.std([1200.5, 30, -4])))
    assert facts(source)["city"]["vocabulary"] == ["Köln", "", "Bonn"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"), {"encoding": "cp1252"}),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), {"encoding": "utf-16", "name": "rows.tsv"}),
        (CLEAN.replace("1200.5", '"1,200.5"').replace("-4", "\u22124"), {"encoding": "utf-8-sig"}),
        (CLEAN.replace("\n,Bonn", "\nNA, Bonn ").replace("ö", "o\u0308", 1), {}),
        (CLEAN.replace("\n,Bonn", "\n-999.0,Bonn"), {"missing": ["-999"]}),
        ("Flats in 2020\n\n" + CLEAN.replace("\n", ",,\n") + ",,,\n", {}),
        ("".join(f"{place or ''},{line}\n" for place, line in enumerate(CLEAN.splitlines())), {}),
        ("".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()), {}),
        (CLEAN.replace("price", "Price "), {}),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, content, options):
    assert read(content, **options).info.fingerprint == read(CLEAN).info.fingerprint


def test_parquet_reads_like_csv(read, tmp_path):
    clean, types = read(CLEAN), pa.csv.ConvertOptions(column_types={"zip": pa.string()}, strings_can_be_null=True)
    rows = pa.csv.read_csv(tmp_path / "rows.csv", convert_options=types).append_column("tags", [[[1], [], [2], []]])
    pa.parquet.write_table(rows, tmp_path / "rows.parquet")
    assert table(tmp_path / "rows.parquet", "price", validation_fraction=0, ignore=["tags"]).info == clean.info
    with pytest.raises(UsageError, match="'tags' holds lists"):
        table(tmp_path / "rows.parquet", "price")


def test_statistics_and_vocabularies_come_from_the_training_rows_alone(read):
    def content(held_out):
        return (
            "x,kind,note,price,split\n"
            + numbered(30, lambda n: f"{n},k{n % 2},row number w{n},{n / 3},train")
            + held_out
        )

    one, other = (read(content(f"\n{row},test")) for row in ("5,k0,row number w1,1", "1e6,new,novel words here,99"))
    assert one.info.facts == other.info.facts
    assert facts(one)["x"]["mean"] == 14.5
    assert facts(one)["note"]["vocabulary"][:3] == ["number", "row", "w0"]
    fold = Selection(one, np.arange(30) % 2 == 1)
    assert (facts(fold)["x"]["mean"], facts(fold)["kind"]["vocabulary"]) == (15, ["k1"])
    assert fold.info.facts["table"]["target"]["mean"] == pytest.approx(5)


def test_held_out_rows_keep_groups_together(read):
    content = "x,patient,price\n" + numbered(100, lambda n: f"{n},p{n // 2},{'high' if n < 20 else 'low'}")
    options = {"group_column": "patient", "validation_fraction": 0.2, "test_fraction": 0.1}
    parts = [read(content, **options), *read(content, split="held_out", **options).values()]
    assert [part.info.is_test for part in parts] == [False, False, True]
    assert all(set(part.labels()) == {0, 1} for part in parts)
    assert sum(len(set(part.example_groups())) for part in parts) == 50
    assert sorted(x for part in parts for x in columns(part)["x"]) == list(range(100))
    assert "patient" not in parts[0].info.features


def test_a_split_may_have_a_file_of_its_own(read, tmp_path):
    (tmp_path / "later.csv").write_text("price;zip;city;size m²\n1,5;99999;Ulm;2,5\n")
    found = columns(read(CLEAN, split="test", test_path=tmp_path / "later.csv"))
    assert found == {"size_m2": [2.5], "city": [b"Ulm"], "zip": [b"99999"], "label": [1.5]}


def test_headings_become_distinct_names(read):
    names = set(read("label,class,a b,a-b,年齢,身長,2nd,price\n1,1,1,1,1,1,1,1\n2,2,2,2,2,2,2,2").info.features)
    assert len(names) == 8
    assert all(name.isidentifier() and name.isascii() for name in names)


def test_a_column_of_identifiers_is_pointed_out(read, caplog):
    read("PassengerId,x,price\n" + numbered(30, lambda n: f"{n},{n},{n / 7}"))
    assert [record.getMessage()[:13] for record in caplog.records if record.levelname == "WARNING"] == ["'PassengerId'"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target": "prize"}, "no column 'prize'. Did you mean"),
        (CLEAN, {"ignore": ["price"]}, "ignore names 'price', as does dataset.table.target"),
        (CLEAN, {"name": "rows.xlsx"}, "Save a spreadsheet as"),
        (CLEAN, {"name": "rows.parquet"}, "Cannot read .* as Parquet"),
        (CLEAN.replace("\n30", "\n3O"), {}, "line 4 has '3O' under 'Size m²', which is not a number"),
        (CLEAN.replace("\n30", "\n#DIV/0!"), {}, "line 4 has '#DIV/0!'"),
        (CLEAN.replace("\n30", "\n1e39"), {}, "too large"),
        (CLEAN.replace(",20\n", ",\n"), {}, "line 3 has nothing under 'price'"),
        (CLEAN.replace(",53111,40", ""), {}, "line 5 has 2 of 4 cells"),
        (CLEAN.replace("Bonn", "Bonn, Rhein"), {}, "line 3 has more cells"),
        (CLEAN.replace("Bonn", "köln"), {}, "Spell one value in one way"),
        (CLEAN.replace("zip", "city"), {}, "two columns named 'city'"),
        (CLEAN + CLEAN, {}, "line 6 repeats the header"),
        ("x;price\n1.234;a\n2.500;b\n", {}, "may be a decimal or thousands"),
        ("x;y;price\n1.5;2,5;a\n2.5;3,5;b\n", {}, "not a number with the decimal mark '.'"),
        ("x,price\n2020-01-02,a\n2020-01-03,b\n", {}, "Dates and numbers with a unit"),
        ("x,price\n5%,a\n7%,b\n", {}, "Dates and numbers with a unit"),
        ("x,price\n1,1.5 kg\n2,2 kg\n3,7 kg\n", {}, "Remove any unit"),
        ("x,price\n1.5 kg,a\n2 kg,b\n", {}, "Dates and numbers with a unit"),
        ("x,price\n1,1\n2,2\n3,3\n", {}, "Set dataset.table.kind"),
        ("x,price\n1,yes\n2,Yes\n3,no\n", {}, "Spell one class in one way"),
        ("x,price\n1,mild\n2,None\n", {}, "list the classes"),
        ("x,Group,price\n1,drug,a\n2,placebo,b\n", {}, "Set dataset.table.group_column to '' for an input"),
        ("x,patient,price\n1,a,a\n2,b,b\n", {"categorical": ["patient"]}, "'patient' .* may be an input"),
        ("x,patient,Slide ID,price\n1,a,s,a\n2,b,t,b\n", {}, "the columns 'patient' and 'Slide ID'"),
        ("price\n1.5\n2.5\n3.5\n", {}, "no column left"),
        ("", {}, "is empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, content, options, message):
    with pytest.raises(UsageError, match=message):
        read(content, **options)
