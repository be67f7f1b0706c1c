"""`sweep.` and `study.` settings that are bound more than once."""

from pathlib import Path

import pytest

from expkit import UsageError
from expkit.studies import files

pytestmark = pytest.mark.usefixtures("workdir")


def read(text, *flags):
    Path("base.gin").write_text("sweep.grid = {'A': [1]}")
    Path("mine.gin").write_text(text)
    return files.read(["mine.gin"], flags).stages[-1].config.sweep


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("sweep.grid", "{'A': [1]}", "{'B': [2]}"),
        ("sweep.search", "{'A': [1]}", "%SPACE"),
        ("sweep.cases", "[{'A': 1}]", "[{'A': 2}]"),
        ("study.after", "{'A': 'base.gin'}", "{'B': 'base.gin'}"),
        ("study.after_best", "{'A': 'base.gin'}", "{'B': 'base.gin'}"),
        ("study.parts", "['base.gin']", "['other.gin']"),
    ],
)
def test_a_second_collection_in_one_file_is_refused(key, first, second):
    with pytest.raises(UsageError, match=f"mine.gin:1: {key} is set again on line 2"):
        read(f"{key} = {first}\n{key} = {second}")


def test_a_grid_that_an_include_would_undo_is_refused():
    with pytest.raises(UsageError, match=r"mine.gin:1: sweep.grid has no effect, since the included .*base.gin:1"):
        read("sweep.grid = {'B': [2]}\ninclude 'base.gin'")


def test_a_second_number_wins_with_a_warning(caplog):
    assert read("sweep.seeds = 2\nsweep.seeds = 3").seeds == 3
    assert "mine.gin:1: sweep.seeds is set again on line 2" in caplog.text


def test_another_source_replaces_a_grid(caplog):
    assert read("include 'base.gin'\ninclude 'base.gin'\nsweep.grid = {'B': [2]}").grid == {"B": (2,)}
    assert read("include 'base.gin'", "sweep.grid = {'C': [3]}").grid == {"C": (3,)}
    assert not caplog.records
