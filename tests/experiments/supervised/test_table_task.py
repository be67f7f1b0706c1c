"""`table.gin`, from a file to an export that takes raw values."""

import csv
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics
from sklearn.feature_extraction.text import CountVectorizer

import expkit
from expkit.data import table
from expkit.models import table_inputs
from tests.runs_on_disk import TWO_REPLICAS, assert_resumes_exactly, csv_rows, flags

pytestmark = pytest.mark.bare

rng = np.random.default_rng(0)
AREA = np.where(rng.random(300) < 0.2, np.nan, rng.normal(1000, 200, 300).round(1))
CITY = rng.choice(["Köln", "Bonn", ""], 300)
NOTE = np.array([f"Flat {n}: {rng.choice(['Sunny!', 'dark,'])} and quiet" for n in range(300)])
PRICE = 1e6 + np.where(np.isnan(AREA), 1500, AREA) + 300 * (CITY == "Bonn") + 400 * (np.char.find(NOTE, "Sunny") > 0)
RAW = {"area": AREA[240:], "city": CITY[240:], "note": NOTE[240:]}


def write(target):
    with Path("flats.csv").open("w", newline="") as file:
        rows = zip(AREA, CITY, NOTE, target, ["train"] * 240 + ["validation"] * 60, strict=True)
        csv.writer(file).writerows([["Area", "City", "Note", "y", "split"], *rows])
    return ["TABLE = 'flats.csv'", "TARGET = 'y'", "dataset.table.vocabulary_size = 5"]


def test_the_encoding_agrees_with_numpy_and_scikit_learn(workdir):
    write(PRICE)
    model = keras.Model(*table_inputs(table(Path("flats.csv"), "y", vocabulary_size=5).info))
    city, note = np.array(["Bonn", "Ulm", ""]), np.array(["SUNNY, sunny flat", "", "quiet cellar"])
    found = model({"area": tf.constant([900, np.nan, 0]), "city": tf.constant(city), "note": tf.constant(note)})
    area = (np.array([900, np.nan, 0]) - np.nanmean(AREA[:240])) / np.nanstd(AREA[:240])
    cities = sorted(set(CITY), key=lambda name: -np.sum(CITY[:240] == name))
    words = CountVectorizer(max_features=5).fit(NOTE[:240])
    order = np.argsort(-words.transform(NOTE[:240]).toarray().sum(0), kind="stable")
    bag = words.transform(note).toarray()[:, order] > 0
    expected = np.column_stack([np.nan_to_num(area), np.isnan(area), city[:, None] == np.array(cities), bag])
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.bare("export")
def test_a_regression_learns_from_every_kind_of_column_and_exports_raw_inputs(workdir):
    scores = expkit.run("table.gin", [*write(PRICE), "task.table.dropout = 0"], run_dir="run")
    Path("flats.csv").rename("new.csv")
    serve = tf.saved_model.load("run/export/saved_model").signatures["serving_default"]
    tensors = {name: tf.constant(values, tf.float32 if name == "area" else tf.string) for name, values in RAW.items()}
    served = serve(**tensors)["prediction"].numpy()
    assert scores["eval/r2"] == pytest.approx(metrics.r2_score(PRICE[240:], served), abs=1e-4)
    assert scores["eval/mae"] == pytest.approx(metrics.mean_absolute_error(PRICE[240:], served), abs=0.1)
    assert scores["eval/rmse"] == pytest.approx(metrics.root_mean_squared_error(PRICE[240:], served), abs=0.1)
    assert scores["eval/r2"] > 0.97
    np.testing.assert_allclose(expkit.load("run").predict(**RAW)["prediction"], served, rtol=1e-6)
    np.testing.assert_allclose(
        keras.saving.load_model("run/export/model.keras")(tensors)["prediction"], served, rtol=1e-6
    )
    expkit.run(mode="predict", run_dir="run", input="new.csv", output="out.csv")
    written = np.genfromtxt("out.csv", delimiter=",", names=True, encoding="utf-8-sig", usecols=(0, 1))
    np.testing.assert_allclose(written["prediction"][240:], served, rtol=1e-6)


@pytest.mark.slow
def test_classes_are_scored_and_predicted_by_name(cli):
    names = np.where(np.median(PRICE) < PRICE, "dear", "cheap")
    scores = expkit.run("table.gin", [*write(names), "task.table.metrics = [@metric.auc]"], run_dir="run")
    dear = expkit.load("run").predict(**RAW)["logits"] @ [-1, 1]
    assert scores["eval/auc"] == pytest.approx(metrics.roc_auc_score(names[240:] == "dear", dear))
    assert scores["eval/accuracy"] == pytest.approx(np.mean((dear > 0) == (names[240:] == "dear")))
    assert scores["eval/accuracy"] > 0.85
    Path("new.csv").write_text("note;city;area\nsunny;Bonn;1500,5\ndark;Ulm;600\n")
    printed = cli("--mode=predict", "--run_dir=run", "--input=new.csv", "--output=out.csv").stderr
    assert "such as 'Ulm'" in printed and "AutoGraph" not in printed
    assert [row["class"] for row in csv_rows("out.csv")] == [
        "dear",
        "cheap",
    ]


@pytest.mark.slow
def test_it_resumes_exactly_on_replicas_in_mixed_precision(workdir):
    bindings = [*write(PRICE), *TWO_REPLICAS, "Experiment.precision = 'mixed_float16'", "Experiment.train_steps = 12"]
    assert_resumes_exactly(bindings, "table.gin")


def test_calendar_fields_are_encoded_as_waves(workdir):
    Path("days.csv").write_text("day,y\n2024-01-01,a\n2024-03-05,b\n")
    model = keras.Model(*table_inputs(table(Path("days.csv"), "y", validation_fraction=0).info))
    fields = {
        "day_day": [31, np.nan],
        "day_days": [19755, np.nan],
        "day_month": [3, np.nan],
        "day_weekday": [0, np.nan],
    }
    found = model({name: tf.constant(values) for name, values in fields.items()})
    np.testing.assert_allclose(found, [[0, 0, 1, 1, 0, 1, 0, 0, -1, 0, 0, 1, 1], [0] * 13], atol=1e-5)


@pytest.mark.slow
def test_prediction_and_a_file_that_is_bound_apart_are_read_as_training_was(workdir):
    rows = [f"{n + 1};{n % 2 == 0};{n % 40 + 1}.000;{n % 28 + 1}/01/2024;{n % 40},5" for n in range(80)]
    Path("cars.csv").write_text("\n".join(["id;used;km;sold;y", *rows]))
    Path("later.tsv").write_text(
        "id\tused\tkm\tsold\ty\n=1\tTRUE\t80.000\t2024-02-01\t-2\nb\tfalse\t7.000\t2024-02-02\t3\nc\tTRUE\t9\t2024-02-02\t40\n"
    )
    apart = ["path = 'later.tsv'", "split = 'train'", "validation_fraction = 0", "kind = 'regression'"]
    bindings = ["TABLE = 'cars.csv'", "TARGET = 'y'", "Experiment.train_steps = 4", "dataset.table.encoding = 'cp1251'"]
    scores = expkit.run("table.gin", [*bindings, *(f"held_out/dataset.table.{own}" for own in apart)], run_dir="run")
    expkit.run(mode="predict", run_dir="run", input="later.tsv", output="later.csv")
    later = csv_rows("later.csv")
    assert [(row["id"], row["y"]) for row in later] == [("'=1", "-2"), ("b", "3"), ("c", "40")]
    errors = [abs(float(row["prediction"]) - float(row["y"])) for row in later]
    assert scores["eval/mae"] == pytest.approx(np.mean(errors), rel=1e-4)

    content = "index;used;km;sold\nЖ;true;80.000;01/02/2024\n;;;\nb;True;80000;2024-02-01\n;;;\n"
    Path("new.csv").write_bytes(content.encode("cp1251"))
    expkit.run(mode="predict", run_dir="run", input="new.csv", output="out.csv")
    found = csv_rows("out.csv")
    assert [(row["index"], row["input_index"]) for row in found] == [("0", "Ж"), ("1", ""), ("2", "b")]
    assert found[0]["prediction"] == found[2]["prediction"] == later[0]["prediction"] != found[1]["prediction"]

    Path("new.csv").write_bytes(content.replace("Ж", "ł").encode("cp1250"))
    expkit.run(
        (), "dataset.table.encoding = 'cp1250'", mode="predict", run_dir="run", input="new.csv", output="out.npz"
    )
    with np.load("out.npz") as written:
        assert (written["index"].tolist(), written["input_index"].tolist()) == ([0, 1, 2], ["ł", "", "b"])


@pytest.mark.slow
def test_an_ensemble_is_told_how_its_input_is_written(cli, workdir):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{n * 7 % 40}.5,{n * 3 % 41}.25\n" for n in range(40)))
    bindings = flags("TABLE = 'rows.csv'", "TARGET = 'y'", "Experiment.train_steps = 2", "sweep.folds = 2")
    cli("--gin_file=table.gin", "--run_dir=cv", "--mode=train", "--jobs=2", *bindings)
    Path("new.csv").write_bytes("id,x\nЖ,3.5\n".encode("cp1251"))
    command = ["--run_dir=cv", "--mode=predict", "--input=new.csv", *flags("dataset.table.encoding = 'cp1251'")]
    cli(*command, "--output=stored.csv")
    cli(*command, "--output=planned.csv", "--gin_file=table.gin", *bindings)
    assert csv_rows("stored.csv") == csv_rows("planned.csv") and csv_rows("stored.csv")[0]["id"] == "Ж"
    with pytest.raises(expkit.UsageError, match=r"TARGET = 'x'.*each run's own config"):
        expkit.run((), "TARGET = 'x'", mode="predict", run_dir="cv", input="new.csv", output="other.csv")
