"""Invented rows in the forms in which well-known tables are published."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from expkit import UsageError
from expkit.data import table
from tests.data.tabular.reading import columns, facts, kinds, numbered, read

pytestmark = pytest.mark.usefixtures("workdir")


def headings(source, kind):
    return sorted({column["heading"] for column in facts(source).values() if column["kind"] == kind})


def test_titanic():
    def row(n):
        ticket = [f"A/5 {21171 + n}", 113803 + n // 8, 373450 + n, f"STON/O2. {3101282 + n}", 347742, 2649, 17463][
            n % 7
        ]
        name = f'"Family{n}, {"Mrs" if n % 2 else "Mr"}. First (""Nick"" Other)"'
        age, cabin, port = (
            "" if n % 5 == 0 else 0.5 + n % 41,
            "" if n % 4 else f"C{n} C{n + 2}",
            "SCQ"[n % 3] * (n != 7),
        )
        fields = n + 1, n % 2, n % 3 + 1, name, "female" if n % 2 else "male", age, n % 4, n % 3
        return ",".join(map(str, [*fields, "LINE" if n == 9 else ticket, 7.25 + n % 11, cabin, port]))

    header = "PassengerId,Survived,Pclass,Name,Sex,Age,SibSp,Parch,Ticket,Fare,Cabin,Embarked\r\n"
    source = read(header + numbered(60, row).replace("\n", "\r\n"), "Survived")
    assert headings(source, "number") == ["Age", "Fare", "Parch", "Pclass", "SibSp"]
    assert (headings(source, "category"), headings(source, "text")) == (
        ["Cabin", "Embarked", "Sex", "Ticket"],
        ["Name"],
    )
    assert (source.info.class_names, source.labels().tolist()) == (("0", "1"), [0, 1] * 30)
    assert columns(source)["name"][0] == b'Family0, Mr. First ("Nick" Other)'


def test_adult(caplog):
    def row(n):
        work, school = ["State-gov", "?", "Private"][n % 3], ["11th", "Bachelors", "7th-8th", "9th", "HS-grad"][n % 5]
        income = ">50K" if n % 2 else "<=50K"
        return f"{20 + n % 17}, {work}, {77516 + n * 7919}, {school}, {n % 13}, United-States, {income}"

    names = ["age", "workclass", "fnlwgt", "education", "education-num", "native-country", "income"]
    data = numbered(40, row) + "\n\n"
    Path("adult.test").write_text("|1x3 Cross validator\n" + numbered(9, lambda n: row(n + 50) + ".") + "\n\n")
    with pytest.raises(UsageError, match=r"adult.data seems to have no header.* 7 columns in dataset.table.columns"):
        read(data, "income", "adult.data")
    options = {"name": "adult.data", "columns": names, "test_path": Path("adult.test")}
    train, test = (read(data, "income", split=split, **options) for split in ("train", "test"))
    assert headings(train, "number") == ["age", "education-num", "fnlwgt"]
    assert facts(train)["workclass"]["vocabulary"] == ["State-gov", "?", "Private"]
    assert train.info.class_names == test.info.class_names == ("<=50K", ">50K")
    assert (train.info.examples, test.labels().tolist()) == (40, [0, 1] * 4 + [0])
    assert "'|1x3 Cross validator'" in caplog.text and "'>50K.' as '>50K'" in caplog.text


def test_bike_sharing():
    def row(n):
        day = np.datetime64("2011-01-01") + n
        return f"{n + 1},{day},1,0,{1 + n // 31},{(n + 6) % 7},{0.2 + n / 300:.6f},{985 + 37 * n}"

    content = "instant,dteday,season,yr,mnth,weekday,temp,cnt\n" + numbered(50, row)
    options = {"target": "cnt", "time_column": "dteday", "validation_fraction": None}
    train, validation = (read(content, split=split, **options) for split in ("train", "validation"))
    assert headings(train, "number") == ["dteday", "mnth", "season", "temp", "weekday", "yr"]
    assert validation.labels().tolist() == [985 + 37 * n for n in range(40, 50)]
    found = columns(train)
    assert found["dteday_month"] == found["mnth"]
    assert [(day + 1) % 7 for day in found["dteday_weekday"]] == found["weekday"]  # The table counts from Sunday.


def test_a_workbook_as_people_keep_one(caplog):
    book = openpyxl.Workbook()
    book.active.append(["Read this first"])
    sheet = book.create_sheet("Sales")
    sheet["B1"] = "Sales in 2024"
    sheet.merge_cells("B1:D1")
    sheet.append([])
    sheet.append([None, "Region", "No.", "Date", "Postcode", "Discount", "Paid", "Amount"])
    for n in range(6):
        region = {0: "North", 3: "South"}.get(n)
        sheet.append([None, region, n + 1, datetime.date(2024, 3, n + 1), 1067 + n % 2, n / 20, n < 2, 10.5 * n + 1])
        sheet.cell(sheet.max_row, 5).number_format, sheet.cell(sheet.max_row, 6).number_format = "00000", "0%"
    sheet.merge_cells("B4:B6")
    sheet.merge_cells("B7:B9")
    sheet.append([None, "Total", None, None, None, None, None, 163.5])
    sheet["K40"].number_format = "0.00"
    book.save("sales.xlsx")
    source = table(Path("sales.xlsx"), "Amount", validation_fraction=0)
    found = columns(source)
    assert found["label"] == [1, 11.5, 22, 32.5, 43, 53.5] and "no" not in found
    assert (found["region"], found["postcode"]) == ([b"North"] * 3 + [b"South"] * 3, [b"01067", b"01068"] * 3)
    assert (found["discount"], found["date_day"]) == ([0, 5, 10, 15, 20, 25], [1, 2, 3, 4, 5, 6])
    assert kinds(source)["paid"] == "category"
    assert "of totals, first sales.xlsx, row 10" in caplog.text and "only the sheet 'Sales'" in caplog.text
