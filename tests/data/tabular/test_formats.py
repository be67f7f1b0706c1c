"""The kinds of file that a table comes in."""

import bz2
import datetime
import decimal
import gzip
import lzma
import uuid
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from expkit import UsageError
from expkit.data import table
from tests.data.tabular.reading import columns, kinds, numbered, read

pytestmark = pytest.mark.usefixtures("workdir")

CLEAN = "size,city,price\n1.5,Köln,10.25\n,Bonn,20.0\n30.0,,30.5\n"


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, lambda data: pa.compress(data, "zstd", True)]
)
def test_a_compressed_file_is_recognised_under_any_ending(pack):
    assert read(pack(CLEAN.encode()), name="rows.bin").info == read(CLEAN).info
    with pytest.raises(UsageError, match="Cannot read cut"):
        read(pack(CLEAN.encode())[:-9], name="cut")


@pytest.mark.parametrize("name", ["rows.parquet", "rows.xlsx", "rows.jsonl", "rows.csv.zip", "folder"])
def test_what_pandas_writes_reads_like_csv(name):
    clean, rows = read(CLEAN), pd.read_csv("rows.csv")
    Path("folder").mkdir()
    rows.to_parquet("rows.parquet")
    rows.to_parquet("folder/part-0.parquet")
    rows.to_excel("rows.xlsx")
    rows.to_json("rows.jsonl", orient="records", lines=True)
    rows.to_csv("rows.csv.zip")
    assert table(Path(name), "price", validation_fraction=0).info == clean.info


def test_an_archive_of_several_tables_is_refused():
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN)
        archive.writestr("b.csv", CLEAN)
    with pytest.raises(UsageError, match="holds 2 files"):
        table(Path("rows.zip"), "price")


@pytest.mark.parametrize(
    ("page", "word"), [("cp1251", "Москва"), ("cp1250", "łagodny"), ("shift_jis", "良\\性"), ("gbk", "恶性")]
)
def test_a_code_page_is_read_once_it_is_named(page, word):
    assert read(f"x,price\n1,{word}\n2,a\n", saved_as=page, encoding=page).info.class_names == ("a", word)


def test_unquoted_tsv_keeps_its_quotes_and_a_cell_may_be_long():
    found = columns(read('c\tprice\n"Great" film\ta\n"Open\tb\nend"\ta\n', name="rows.tsv"))
    assert found["c"] == [b'"Great" film', b'"Open', b'end"']
    content = "c,price\n" + numbered(4, lambda n: f"{'w' * (150_000 if n == 2 else 1)},{'ab'[n % 2]}")
    assert list(map(len, columns(read(content))["c"])) == [1, 1, 150_000, 1]


def test_every_type_of_parquet_column():
    moment = datetime.datetime(2024, 2, 29, 6, 30, tzinfo=datetime.UTC)
    typed = {
        "key": pa.array([uuid.uuid4().bytes for _ in range(2)], pa.uuid()),
        "zip": pa.array(["53111", "50667"], pa.string_view()),
        "raw": pa.array([b"a", b"b"]),
        "flag": pa.array([True, None]),
        "money": pa.array([decimal.Decimal("1.250"), decimal.Decimal("2.000")]),
        "half": pa.array(np.array([0.5, 2], np.float16)),
        "wait": pa.array([1500, 60_000], pa.duration("ms")),
        "at": pa.array([moment, None], pa.timestamp("ns", "Asia/Kolkata")),
        "on": pa.array([moment.date(), None]),
        "place": pa.array([{"lat": 1.5, "lon": 2.5}, None]),
        "vector": pa.array([[1.0, 2.0], [3.0, 4.0]]),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[[5, 6]], [[7, 8]]])),
        "nothing": pa.nulls(2),
        "tags": pa.array([["a"], []]),
        "picture": pa.array([b"\xff\xd8", b"\xff"]),
        "price": pa.array(["a", "b"]).dictionary_encode(),
    }
    pa.parquet.write_table(pa.table(typed), "rows.parquet")
    with pytest.raises(UsageError, match=r"'tags' holds lists or bytes.*dataset.table.ignore"):
        table(Path("rows.parquet"), "price")
    found = columns(
        table(Path("rows.parquet"), "price", validation_fraction=0, ignore=["key", "tags", "picture", "place"])
    )
    expected = {"zip": [b"53111", b"50667"], "raw": [b"a", b"b"], "flag": [b"true", b""], "money": [1.25, 2]}
    expected |= {"half": [0.5, 2], "wait": [1.5, 60], "vector_1": [2, 4], "tensor_0": [5, 7]}
    assert {name: found[name] for name in expected} == expected
    assert (found["at_hour"][0], found["on_day"][0], "place_lat" in found) == (6.5, 29, False)


def test_what_pandas_notes_of_a_column_holds():
    rows = pd.DataFrame({"zone": pd.Categorical([3, 1, 3]), "x": [0.5, 1, 2], "price": list("aba"), "when": [9, 2, 4]})
    rows.set_index("when").to_parquet("rows.parquet")
    assert kinds(table(Path("rows.parquet"), "price", validation_fraction=0)) == {"zone": "category", "x": "number"}


def test_a_workbook_with_two_tables_needs_a_choice_and_an_error_cell_is_no_gap():
    book = openpyxl.Workbook()
    for title, cell in (("2023", 3.5), ("2024", "#DIV/0!")):
        sheet = book.create_sheet(title)
        for row in (["x", "price"], [1.5, "a"], [2.5, "b"], [cell, "a"]):
            sheet.append(row)
    book.save("rows.xlsx")
    assert columns(table(Path("rows.xlsx"), "price", sheet="2023", validation_fraction=0))["x"] == [1.5, 2.5, 3.5]
    for sheet, message in {None: "dataset.table.sheet", "2024": "row 4 has '#DIV/0!'"}.items():
        with pytest.raises(UsageError, match=message):
            table(Path("rows.xlsx"), "price", sheet=sheet)
    book.remove(book["2024"])
    book.save("rows.xlsx")
    with pytest.raises(UsageError, match="no sheet '2024'"):
        table(Path("rows.xlsx"), "price", sheet="2024")
