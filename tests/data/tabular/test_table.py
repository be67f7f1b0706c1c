"""`dataset.table`: its rows, its splits, and what it refuses."""

from pathlib import Path

import numpy as np
import pytest

from expkit import UsageError
from expkit.data import cross_validation, splits, table
from expkit.data.parts import Selection
from expkit.data.tabular import formats
from expkit.data.tabular.source import as_trained
from expkit.runtime import process_state
from tests.data.tabular.reading import columns, facts, kinds, numbered, read

pytestmark = pytest.mark.usefixtures("workdir")

CLEAN = "Size m²,city,zip,price\n1200.5,Köln,01067,10.25\n,Bonn,53111,20\n30,Köln,01067,30.5\n-4,,53111,40\n"


def test_columns_keep_their_raw_values():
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
        (
            CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
            {"saved_as": "cp1252", "encoding": "cp1252"},
        ),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), {"saved_as": "utf-16", "name": "rows.tsv"}),
        (CLEAN.replace("1200.5", '"1,200.5"').replace("-4", "\u22124"), {"saved_as": "utf-8-sig"}),
        (CLEAN, {"encoding": "cp1251", "name": "rows.data"}),
        (CLEAN.replace("\n", "\r").replace(",Bonn", ', "Bonn" '), {}),
        ("Price\nExported,today\n" + CLEAN, {}),
        (CLEAN.partition("\n")[2], {"columns": ["Size m²", "city", "zip", "price"]}),
        (CLEAN, {"columns": ["Size m²", "city", "zip", "price"]}),
        (CLEAN + "5,Ulm,89073,NA\n,,,\n7,Ulm,89073,\n", {}),
        (CLEAN + "1226.5,Total,,100.75\n", {}),
        (CLEAN.replace("\n,Bonn", "\nNA, Bonn ").replace("ö", "o\u0308", 1), {}),
        (CLEAN.replace("\n,Bonn", "\n-999.0,Bonn"), {"missing": ["-999"]}),
        ("Flats in 2020\n\n" + CLEAN.replace("\n", ",,\n") + ",,,\n", {}),
        ("".join(f"{place or ''},{line}\n" for place, line in enumerate(CLEAN.splitlines())), {}),
        ("".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()), {}),
        (CLEAN.replace("price", "Price "), {}),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(content, options):
    assert read(content, **options).info.fingerprint == read(CLEAN).info.fingerprint


def test_statistics_and_vocabularies_come_from_the_training_rows_alone():
    def content(held_out):
        return (
            "x,kind,note,price,split\n"
            + numbered(30, lambda n: f"{n}.0001,k{n % 2},row number w{n},{n / 3},train")
            + held_out
        )

    one, other = (read(content(f"\n{row},test")) for row in ("5,k0,row number w1,1", "1e6,new,novel words here,99"))
    assert one.info.facts == other.info.facts
    assert facts(one)["x"]["mean"] == pytest.approx(14.5001)
    assert facts(one)["note"]["vocabulary"][:3] == ["number", "row", "w0"]
    fold = Selection(one, np.arange(30) % 2 == 1)
    assert (facts(fold)["x"]["mean"], facts(fold)["kind"]["vocabulary"]) == (pytest.approx(15.0001), ["k1"])
    assert fold.info.facts["table"]["target"]["mean"] == pytest.approx(5)


def test_held_out_rows_keep_groups_together():
    content = "x,patient,price\n" + numbered(100, lambda n: f"{n},p{n // 2},{'high' if n < 20 else 'low'}")
    options = {"numeric": ["x"], "group_column": "patient", "validation_fraction": 0.2, "test_fraction": 0.1}
    parts = [read(content, **options), *read(content, split="held_out", **options).values()]
    assert [part.info.is_test for part in parts] == [False, False, True]
    assert all(set(part.labels()) == {0, 1} for part in parts)
    assert sum(len(set(part.example_groups())) for part in parts) == 50
    assert sorted(x for part in parts for x in columns(part)["x"]) == list(range(100))
    assert "patient" not in parts[0].info.features


def test_a_split_may_have_a_file_of_its_own():
    Path("later.csv").write_text("price;zip;city;size m²\n1,5;99999;Ulm;2,5\n")
    found = columns(read(CLEAN, split="test", test_path=Path("later.csv")))
    assert found == {"size_m2": [2.5], "city": [b"Ulm"], "zip": [b"99999"], "label": [1.5]}


def test_headings_become_distinct_names():
    names = set(read("label,class,a b,a-b,年齢,身長,2nd,price\n1,1,1,1,1,1,1,1\n2,2,2,2,2,2,2,2").info.features)
    assert len(names) == 8
    assert all(name.isidentifier() and name.isascii() for name in names)


def test_rows_without_a_target_are_counted_and_the_others_keep_their_numbers(caplog):
    source = read("x,price\n1,1.5\n2,NA\n,\n\n4,-999\n5,2.5\n6,3.5\n", missing=["-999"])
    assert (source.example_names(), source.labels().tolist()) == (["1", "5", "6"], [1.5, 2.5, 3.5])
    assert "3 row(s) without a value under 'price', first rows.csv, line 3" in caplog.text


def test_a_heading_may_be_one_of_its_own_values():
    source = read(",x,spam\n0,1,spam\n1,3,ham\n", "spam")
    assert (source.info.class_names, source.info.examples) == (("ham", "spam"), 2)
    assert read("2020,2021,price\n1,2,a\n3,4,b\n").info.examples == 2


def test_a_minus_is_a_class_beside_a_plus():
    assert read("x,price\n1,+\n2,-\n3,?\n").info.class_names == ("+", "-")


SALES = "shop,sold,price\nA,3,1.5\nB,4,2.5\nC,5,3.25\nD,2,4\nE,6,2\nF,1,3\n"


@pytest.mark.parametrize(
    ("content", "totals"),
    [
        (SALES + "Total,21,16.25\n", 1),
        (SALES + ",21,16.25\n", 1),
        (SALES + "Grand total:,21,2.708\nAverage,3.5,2.708\n", 2),
        (SALES + "Summe,500,400\n", 1),
        (SALES.replace("\nA", "\nTotal,21,16.25\nA"), 1),
        (SALES.replace("\nD", "\nNorth total,12,7.25\nD") + "South total,9,9\nTotal,21,16.25\n", 3),
        (SALES + "Total,5,3.5\n", 0),
        (SALES.replace("B", "Total").replace("E", "Total"), 0),
    ],
)
def test_a_row_of_totals_is_no_example(content, totals, caplog):
    assert read(content).info.examples == content.count("\n") - 1 - totals
    assert (f"{totals} row(s) of totals" in caplog.text) == bool(totals)


DAYS = np.random.default_rng(0).permutation(100) // 2
DATED = "day,x,price\n" + numbered(100, lambda n: f"{np.datetime64('2024-01-01') + DAYS[n]},{n / 7},{n / 3}")


def test_the_latest_rows_are_held_out_and_no_day_is_divided():
    options = {"time_column": "day", "validation_fraction": None, "test_fraction": 0.11}
    parts = [read(DATED, **options), *read(DATED, split="held_out", **options).values()]
    days = [np.array(columns(part)["day_days"]) - 19723 for part in parts]
    assert [len(own) for own in days] == [2 * len(set(own)) for own in days]
    assert [(own.min(), own.max()) for own in days] in (
        [(0, a), (a + 1, b), (b + 1, 49)] for a in (33, 34) for b in (43, 44)
    )


def test_nothing_else_may_mix_the_future_into_training():
    Path("earlier.csv").write_text("day,x,price\n2024-01-05,1,1\n")
    with pytest.raises(UsageError, match=r"'test' .* does not begin after 'train' ends"):
        read(DATED, time_column="day", test_path=Path("earlier.csv"))
    with pytest.raises(UsageError, match="would train on the future"):
        cross_validation(lambda: read(DATED, time_column="day"))
    with pytest.raises(UsageError, match="line 102 has nothing under 'day', the time_column"):
        read(DATED + "\n,1,1", time_column="day")


TRAINING = "member;zone;km;day;share;price\nTrue;01;1.000;13/01/2024;5,5 %;low\nFalse;02;2.500;02/03/2024;7 %;high\n"
OTHER = "member;zone;km;day;share;price\ntrue;1;80.000;01/02/2024;6%;Low.\n0;2.0;3;01/02/2024;7%;low\n"


@pytest.mark.parametrize("is_bound_apart", [False, True])
def test_another_file_is_read_as_training_inferred(is_bound_apart, caplog):
    Path("other.csv").write_text(OTHER)
    source = read(TRAINING, split="test", test_path=Path("other.csv"))
    if is_bound_apart:  # Alone, it would take 80.000 for eighty, and 'member' and 'zone' for other things.
        alone = OTHER.replace(";", "\t").replace("01/02/2024", "2024-02-01").replace("Low.", "low")
        source = as_trained(read(alone, name="alone.tsv"), read(TRAINING).info)
    found = columns(source)
    assert (found["member"], found["zone"], found["km"]) == ([b"True", b"False"], [b"01", b"02"], [80000, 3])
    assert (found["day_month"], found["share"], found["label"]) == ([2, 2], [6, 7], [1, 1])
    assert source.info.class_names == ("high", "low")
    assert "'true' as 'True'" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("6%", "0,06", "may be a fraction or a percentage"),
        ("6%", "6 kg", "line 2 has '6 kg' under 'share', which is not a number in '%'"),
        ("01/02/2024", "soon", "not a date like the others"),
        (";", ",", "may be a decimal or thousands"),
        ("ow", "ittle", r"other.csv, line 2 .* shares no class with rows.csv"),
    ],
)
def test_another_file_that_does_not_fit_training_is_refused(old, new, message):
    Path("other.csv").write_text(OTHER.replace(old, new))
    with pytest.raises(UsageError, match=message):
        read(TRAINING, test_path=Path("other.csv"))


def test_a_file_is_parsed_once_for_all_splits_and_again_after_an_edit(monkeypatch):
    opened, real = [], formats._unpacked
    monkeypatch.setattr(formats, "_unpacked", lambda *arguments: opened.append(1) or real(*arguments))
    first = read(DATED, validation_fraction=0.2)
    assert (
        first.info.examples + table(Path("rows.csv"), "price", "validation", validation_fraction=0.2).info.examples
        == 100
    )
    assert len(opened) == 1
    assert read(DATED.replace("2024", "2023"), validation_fraction=0.2).info.fingerprint != first.info.fingerprint


def test_a_run_of_format_1_reads_its_table_as_it_was_trained():
    """The fingerprints are those that release 0.2.0 gives."""
    rows = numbered(30, lambda n: f"{n + 1},20240{n % 9 + 1}01T000000,{n % 3} rooms,Köln,{'ab'[n % 2]}{'.' * (n > 20)}")
    content = f"record_no,sold,size,city,price\n{rows}\n,,,,\n465,,,Total,a\n"
    with process_state.restored():
        splits.follow("name")
        parts = [
            read(content, saved_as="cp1252", split=own, validation_fraction=None) for own in ("train", "validation")
        ]
    assert kinds(parts[0]) == {"record_no": "number", "sold": "category", "size": "category", "city": "category"}
    assert [part.info.fingerprint for part in parts] == ["eff183ef268e7707", "98464b07d47617e9"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"target": "prize"}, "no column 'prize'. Did you mean"),
        (CLEAN, {"ignore": ["price"]}, "ignore names 'price', as does dataset.table.target"),
        (CLEAN, {"saved_as": "cp1252"}, "line 1 is not utf-8 text.*dataset.table.encoding = 'cp1252'"),
        ("x,price\n" + "1,a\n" * 20000 + "2,Москва", {"saved_as": "cp1251"}, "line 20002 is not utf-8"),
        (CLEAN, {"saved_as": "cp1252", "encoding": "western"}, "no encoding 'western'"),
        (CLEAN.partition("\n")[2], {}, "seems to have no header: line 1 .* 4 columns in dataset.table.columns"),
        ("1.5,low\n2.5,high\n3,low\n", {"target": "low"}, "seems to have no header"),
        (
            "1.5,low\n2.5,high\n",
            {"columns": ["a", "b", "c", "price"]},
            "has 2 cells, and dataset.table.columns names 4",
        ),
        ('x,price\n1,"a\nb"\n\n2,"c\n3,d\n', {}, "line 5 has a stray or unclosed quote"),
        ('x,c,price\n1,"a\r\nb",a\n\n2,c,b\noh,d,a\n', {}, "line 6 has 'oh'"),
        (CLEAN, {"name": "rows.parquet"}, "Cannot read .* as Parquet"),
        (CLEAN.replace("\n30", "\n3O"), {}, "line 4 has '3O' under 'Size m²', which is not a number"),
        (CLEAN.replace("\n30", "\n#DIV/0!"), {}, "line 4 has '#DIV/0!'"),
        (CLEAN.replace("\n30", "\n1e39"), {}, "too large"),
        (CLEAN.replace(",20\n", ",#REF!\n"), {}, "line 3 has '#REF!' under 'price'"),
        ("x,price\n1,\n2,NA\n", {}, "no value under 'price'"),
        (CLEAN.replace(",53111,40", ""), {}, "line 5 has 2 of 4 cells"),
        (CLEAN.replace("Bonn", "Bonn, Rhein"), {}, "line 3 has more cells"),
        (CLEAN.replace("Bonn", "köln"), {}, "Spell one value in one way"),
        (CLEAN.replace("zip", "city"), {}, "two columns named 'city'"),
        (CLEAN + CLEAN, {}, "line 6 repeats the header"),
        ("x;price\n1.234;a\n2.500;b\n", {}, "may be a decimal or thousands"),
        ("x;y;price\n1.5;2,5;a\n2.5;3,5;b\n", {}, "not a number with the decimal mark '.'"),
        ("x,price\n1,1.5 kg\n2,2 kg\n3,7 g\n", {}, "line 4 has '7 g' .* Use one unit"),
        ("x,price\n1,low\n2,high\n3,low.\n", {}, "line 4 has 'low.' .* Spell one class in one way"),
        ("x,price\n1,1\n2,2\n3,3\n", {}, "Set dataset.table.kind"),
        ("x,price\n1,yes\n2,Yes\n3,no\n", {}, "Spell one class in one way"),
        ("x,price\n1,mild\n2,None\n", {}, "list the classes"),
        ("x,Group,price\n1,drug,a\n2,placebo,b\n", {}, "Set dataset.table.group_column to '' for an input"),
        ("x,patient,price\n1,a,a\n2,b,b\n", {"categorical": ["patient"]}, "'patient' .* may be an input"),
        ("x,patient,Slide ID,price\n1,a,s,a\n2,b,t,b\n", {}, "the columns 'patient' and 'Slide ID'"),
        ("price\n1.5\n2.5\n3.5\n", {}, "no column left"),
        ("", {}, "is empty"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else None,
)
def test_what_is_wrong_or_ambiguous_is_named(content, options, message):
    with pytest.raises(UsageError, match=message):
        read(content, **options)
