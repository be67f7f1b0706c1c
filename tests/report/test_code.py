"""Runs whose code or files differ are kept apart, and the difference is named."""

import pytest

import expkit
from expkit.runs.origin import Training
from expkit.runs.record import Record
from tests.report import written

FILE = {"path": "vocabulary.txt", "part": "content"}


def write(folder, score, key, entry, **options):
    record = Record.read(run := written.run(folder, score, **options))
    inputs = {key: {"role": "training", "default": True, **entry}}
    record.origin = Training(record.id, record.settings | inputs).as_json()
    record.write(run)


@pytest.mark.parametrize(("key", "more"), [("code of own.net", {}), ("content of vocabulary.txt", {"place": FILE})])
def test_seeds_with_other_code_or_files_are_not_averaged(tmp_path, key, more):
    for seed, (digest, score) in enumerate([("aaaa", 0.5), ("aaaa", 0.7), ("bbbb", 0.9)]):
        write(tmp_path / str(seed), score, key, {"value": digest, **more}, seed=seed)
    expkit.run(mode="report", run_dir=tmp_path)
    rows = written.sheet(tmp_path)
    assert [(row[key], row["group"]) for row in rows.values()] == [("aaaa", "1"), ("aaaa", "1"), ("bbbb", "2")]
    assert rows["0"][f"mean {written.ACCURACY}"] == "0.6"


def test_a_difference_between_settings_names_the_code_if_that_differs_too(tmp_path, capsys):
    write(tmp_path / "a", 0.9, "code of net", {"value": "aaaa"}, rate=0.1)
    write(tmp_path / "b", 0.5, "code of net", {"value": "bbbb"}, rate=0.2)
    expkit.run(mode="report", run_dir=tmp_path)
    named = "learning_rate = 0.1, code of net = aaaa minus learning_rate = 0.2, code of net = bbbb"
    assert named in capsys.readouterr().out
    assert "code of net" in (tmp_path / "table.tex").read_text()


def test_seeds_that_read_other_data_from_one_place_are_not_averaged(tmp_path):
    for seed, (digest, score) in enumerate([("aaaa", 0.5), ("aaaa", 0.7), ("bbbb", 0.9)]):
        write(tmp_path / str(seed), score, "training data", {"value": digest, "default": False}, seed=seed)
    expkit.run(mode="report", run_dir=tmp_path)
    rows = written.sheet(tmp_path)
    assert [(row["training data"], row["group"]) for row in rows.values()] == [
        ("aaaa", "1"),
        ("aaaa", "1"),
        ("bbbb", "2"),
    ]
