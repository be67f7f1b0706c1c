"""What a column is read as."""

import numpy as np
import pandas as pd
import pytest

from expkit import UsageError
from tests.data.tabular.reading import columns, facts, kinds, read, with_column

pytestmark = pytest.mark.usefixtures("workdir")

SHUFFLED = np.random.default_rng(0).permutation(60)
SPREAD = np.random.default_rng(0).choice(10**6, 60, replace=False)


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("record_no", range(1, 61)),
        ("record_no", range(1, 7)),
        ("n", SHUFFLED),
        ("lfd", [float(n) for n in range(90) if n % 3]),
        ("n", [*range(59), 7]),
        ("Customer ID", SPREAD // 10**4),
        ("policy number", SPREAD),
        ("PassengerId", [7, 3, 5]),
        ("ref", [f"a{n:x}" for n in SPREAD]),
        ("", "abc"),
    ],
)
def test_row_counters_and_identifiers_are_no_inputs_unless_declared(heading, cells, caplog):
    assert kinds(with_column(cells, heading)) == {"x": "number"}
    assert "left out of the inputs" in caplog.text and repr(heading or "Unnamed: 0") in caplog.text
    assert len(kinds(with_column(cells, heading, categorical=[heading or "Unnamed: 0"]))) == 2


@pytest.mark.parametrize(
    ("heading", "cells", "kind"),
    [
        ("income", np.sort(SPREAD), "number"),
        ("age", 20 + SPREAD % 50, "number"),
        ("year", range(1960, 2020), "number"),
        ("index", SHUFFLED / 7, "number"),
        ("valid", SHUFFLED % 2, "number"),
        ("shop_id", SHUFFLED % 4, "category"),
        ("ticket", [f"PC {n}" if n % 4 == 0 else 5000 + n // 2 for n in range(60)], "category"),
        ("diagnosis", [250.83, 428, 428, 414, "V57", "E909", "V45"] * 3, "category"),
        ("doors", [2, 3, 4, "5more"] * 5, "category"),
        ("deck", ["1st", "2nd", "3rd"], "category"),
        ("seat", ["12A", "12B", "3C", "3A"], "category"),
        ("band", ["<20", "20-29", ">=30"], "category"),
        ("answer", ["1 Low", "2 Medium", "3 High"], "category"),
        ("version", ["1.2.10", "1.2.11", "2.0.1"], "category"),
        ("season", ["2010-11", "2011-12", "2012-13"], "category"),
        ("month", ["Jan", "Feb", "May"], "category"),
    ],
)
def test_what_only_resembles_something_else_keeps_its_kind(heading, cells, kind):
    assert kinds(with_column(cells, heading))[heading] == kind


def test_an_identifier_moves_no_row_into_another_split():
    rows = [f"{np.sin(n):.4f},{'ab'[n % 2]}" for n in range(60)]
    bare = read("\n".join(["x,price", *rows]), validation_fraction=0.3).info
    counted = "\n".join(["n,x,price", *(f"{n},{row}" for n, row in enumerate(rows))])
    assert (
        read(counted, validation_fraction=0.3).info == bare == read(counted, validation_fraction=0.3, ignore=["n"]).info
    )


@pytest.mark.parametrize(
    ("cells", "unit", "values"),
    [
        (["5%", "7.5 %", ""], "%", [5, 7.5, np.nan]),
        (["$1,200.50", "-$3", "$-4"], "$", [1200.5, -3, -4]),
        (["1.200,5 €", "3 €"], "€", [1200.5, 3]),
        (["1 year", "12 years"], "year", [1, 12]),
        (["23.4 kmpl", "NA", "17 kmpl"], "kmpl", [23.4, np.nan, 17]),
        (["5kg", "7kg"], "kg", [5, 7]),
        (["-3 °C", "20 °C"], "°C", [-3, 20]),
    ],
)
def test_numbers_with_one_unit_are_numbers(cells, unit, values):
    content = "\n".join(["c\tprice", *(f"{cell}\t{'ab'[place % 2]}" for place, cell in enumerate(cells))])
    source = read(content, name="rows.tsv")
    assert facts(source)["c"]["unit"] == unit
    np.testing.assert_allclose(columns(source)["c"], values, rtol=1e-6)


def test_a_target_may_have_a_unit():
    assert read("x,price\n1,1.5 kg\n2,2 kg\n3,7 kg\n").labels().tolist() == [1.5, 2, 7]


def test_one_and_one_point_zero_are_one_category():
    assert columns(with_column(["1", "1.0", "1.10", "1.1"], categorical=["c"]))["c"] == [b"1", b"1", b"1.10", b"1.1"]


MOMENTS = pd.to_datetime(["2024-02-29 23:30:15", "1999-12-01 00:05:00", "2031-07-13 12:00:00"])


@pytest.mark.parametrize(
    "written",
    [
        *(
            MOMENTS.strftime(form)
            for form in (
                "%Y-%m-%dT%H:%M:%S",
                "%Y-%m-%d %H:%M:%S.000Z",
                "%Y%m%dT%H%M%S",
                "%Y/%m/%d %H:%M:%S",
                "%d.%m.%Y %H:%M:%S",
                "%d/%m/%Y %H:%M:%S",
                "%m/%d/%y %I:%M:%S %p",
                "%d-%b-%Y %H:%M:%S",
                "%a, %B %d, %Y %H:%M:%S",
            )
        ),
        MOMENTS.tz_localize("UTC").tz_convert("America/St_Johns").strftime("%Y-%m-%dT%H:%M:%S%z"),
    ],
    ids=lambda written: written[0],
)
def test_a_time_becomes_elapsed_time_and_calendar_fields(written):
    found = columns(with_column([*written, ""]))
    expected = {
        "days": (MOMENTS - pd.Timestamp(0)) / pd.Timedelta(days=1),
        "month": MOMENTS.month,
        "day": MOMENTS.day,
        "weekday": MOMENTS.day_of_week,
        "hour": (MOMENTS - MOMENTS.normalize()) / pd.Timedelta(hours=1),
    }
    for part, values in expected.items():
        np.testing.assert_allclose(found[f"c_{part}"], [*values, np.nan], rtol=1e-6, err_msg=part)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["01/02/2024", "03/02/2024"], {"day_first": True}),
        (["02/01/2024", "02/03/2024"], {"day_first": False}),
        (["01.02.2024", "03.02.2024"], {}),
        (["45323", "45325"], {}),
        (["20240201", "20240203"], {}),
        (["1 Feb 2024", "3 Feb 2024"], {}),
    ],
)
def test_a_date_has_no_hour(cells, options):
    found = columns(with_column(cells, "date", **options))
    assert (found["date_month"], found["date_day"], "date_hour" in found) == ([2, 2], [1, 3], False)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "line 2 has '01/02/2024'.* dataset.table.day_first"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "line 4 has '02/15/2024'.* not a date like the others"),
        (["2024-02-28", "2024-02-29", "2024-02-30"], "line 4 has '2024-02-30'"),
        (["20.1 kmpl", "19 kmpl", "26.6 km/kg"], "line 4 has '26.6 km/kg'.* Use one unit"),
        (["5 kg", "7 kg", "3"], "other rows have no unit"),
        (["$5", "$7", "€3"], "Use one unit"),
        (["1.5K", "2M", "3K"], "Use one unit"),
        (["0.7", "<0.5", "<0.5", "<0.5"], "line 3 has '<0.5'.* a bound"),
        (["1.5 mg", "> 100 mg"], "a bound"),
        (["(5.25)", "(3)", "4"], "a sign of its own"),
        ([*SPREAD, "n.k.", "n.k.", "n.k.", "n.k."], "'n.k.' under 'c', which is not a number"),
        (["1.5", "inf"], "too large"),
    ],
)
def test_what_would_be_misread_is_refused_unless_it_is_declared_a_category(cells, message):
    with pytest.raises(UsageError, match=message):
        with_column(cells)
    assert kinds(with_column(cells, categorical=["c"]))["c"] == "category"
