"""The tables, differences and figures for a paper."""

import re
import shutil
import subprocess
import xml.etree.ElementTree
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import expkit
from expkit import report
from expkit.report.paper import figures
from tests.report import written
from tests.report.written import run, sweep
from tests.runs_on_disk import csv_rows, load, toy

DONE = "completed"
AWKWARD = r"[a]_b *c* | $x^2$ 50% & #1 {\input{z}} <i>~ -- `q` _u_"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    written.study(folder := tmp_path_factory.mktemp("paper"))
    return folder


def table(folder, *bindings):
    """Returns the rows of each table in table.md, and the whole text."""
    expkit.run(bindings=bindings, mode="report", run_dir=folder)
    text = (folder / "table.md").read_text()
    blocks = [block.splitlines() for block in text.split("\n\n") if block.startswith("|")]
    return [[line[2:-2].split(" | ") for line in (block[0], *block[2:])] for block in blocks], text


def test_the_default_table_gives_the_test_score_of_what_validation_chose(study):
    (rows, differences), text = table(study)
    assert rows == [
        ["stage", "temperature", "test/accuracy (%)", "seeds"],
        ["finetune", "0.1", "**71.0 ± 1.0**", "3"],
        ["finetune", "0.5", "61.0 ± 1.0", "3"],
        ["scratch", "", "51.7 ± 2.1", "3"],
    ]
    assert "finetune, temperature = 0.1: RATE = 0.003 was chosen among 2 by eval/accuracy." in text
    assert differences[1][1:5] == ["scratch", "test/accuracy (%)", "+19.3", "+16.5 to +22.2"]
    assert differences[2][3:6] == ["+10.0", "+10.0 to +10.0", "paired over 3 seeds; the examples are held fixed"]


def test_each_stage_has_its_own_best(study):
    (rows, differences), _ = table(study, "report.only={'stage': ['pretrain', 'finetune']}")
    assert [row[2] for row in rows[1:]] == ["**99.0 ± 0.0**", "**99.0 ± 0.0**", "**71.0 ± 1.0**", "61.0 ± 1.0"]
    assert [[name.partition(",")[0] for name in row[:2]] for row in differences[1:]] == [
        ["pretrain", "finetune"],
        ["pretrain"] * 2,
        ["finetune"] * 2,
    ]


def test_settings_choose_rows_columns_names_and_digits(study):
    (rows, differences), _ = table(
        study,
        "report.rows=['RATE']",
        "report.columns=['temperature']",
        "report.metrics=['test/accuracy']",
        "report.only={'stage': 'finetune'}",
        "report.names={'RATE': 'Rate', 'temperature': 'τ', 'test/accuracy': 'Top-1', 0.03: 'high'}",
        "report.percent=False",
        "report.decimals=2",
        "report.compare=[({'temperature': 0.5, 'stage': 'finetune'}, {'stage': 'scratch'})]",
    )
    assert rows == [
        ["Rate", "τ = 0.1: Top-1", "τ = 0.5: Top-1", "seeds"],
        ["0.003", "**0.71 ± 0.01**", "**0.61 ± 0.01**", "3"],  # Bold is what validation chose.
        ["high", "0.91 ± 0.01", "0.81 ± 0.01", "3"],
    ]
    low, high = scipy.stats.ttest_rel([0.6, 0.61, 0.62], [0.5, 0.51, 0.54]).confidence_interval()
    assert differences[1][3:5] == ["+0.09", f"{low:+.2f} to {high:+.2f}"]


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("report.rows=['temprature']", "no setting 'temprature'. Did you mean"),
        ("report.metrics=['f1']", "no metric 'f1'"),
        ("report.rows=[]", "share a cell, and nothing chooses among them. Add 'stage'"),
        ("report.decimal=2", "Did you mean 'decimals'"),
        ("report.decimals='two'", "report.decimals must be"),
        ("report.only={'RATE': 7}", "no run has"),
        ("LEARNING_RATE=1", "reads no config but"),
    ],
)
def test_a_wrong_setting_is_named(study, binding, message):
    with pytest.raises(expkit.UsageError, match=message):
        table(study, binding)


def test_rows_show_their_parents_settings_and_stages_are_ranked_apart(study, compare):
    text, rows = compare(study)
    row = rows["finetune/t=0.5,r=FT_RATE,seed=1"]
    assert (row["task.simclr.temperature"], row["RATE"]) == ("0.5", "0.003")
    assert "pretrain:task.simclr.temperature" not in row
    assert "Best mean of finetune: 0.81 ± 0 finetune, temperature=0.1, RATE=0.003" in text
    assert "Its test/accuracy is 0.71 ± 0.01." in text and "Best trial of scratch: 0.5" in text
    last = csv_rows(study / "report_groups.csv")[-1]
    assert float(last["deviation test/accuracy"]) == pytest.approx(np.std([0.5, 0.51, 0.54], ddof=1))


def test_failed_seeds_count_against_a_setting(tmp_path, compare):
    lucky = [(1, 0, DONE, 0.99), *((1, seed, "failed") for seed in range(1, 5))]
    flawed = [*((0.5, seed, DONE, 0.9) for seed in range(4)), (0.5, 4, "failed", 0.1)]
    sweep(tmp_path, [*lucky, *flawed, *((0.1, seed, DONE, 0.7) for seed in range(5))])
    text, _ = compare()
    assert "Best mean: 0.7 ± 0 RATE=0.1" in text and "4 of the 5 seeds of its setting failed" in text
    cells = [row[1] for row in table(tmp_path)[0][0][1:]]
    assert cells == ["99.0 (1 of 5 seeds, 4 failed)", "90.0 ± 0.0 (4 of 5 seeds, 1 failed)", "**70.0 ± 0.0**"]


def awkward(folder):
    for seed in range(2):
        for place, name in enumerate([AWKWARD, "_plain"]):
            run(
                folder / f"{place}{seed}",
                0.1,
                0.5 + place / 10 + seed / 100,
                seed=seed,
                settings={"a.name": repr(name)},
            )
    report.write(folder)


def test_names_stay_text_in_markdown(tmp_path):
    from markdown_it import MarkdownIt

    awkward(tmp_path)
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render((tmp_path / "table.md").read_text())
    cells = xml.etree.ElementTree.fromstring(f"<r>{html}</r>").findall("table/tbody/tr")[0]
    assert cells[0].text == AWKWARD and len(cells[0]) == 0


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.slow
def test_the_latex_compiles_with_its_figure(tmp_path):
    awkward(tmp_path)
    body = r"\input{table}\includegraphics{report_scores}"
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{body}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert r"\textbf{60.5 $\pm$ 0.7}" in (tmp_path / "table.tex").read_text()
    texts = [node.text for node in xml.etree.ElementTree.parse(tmp_path / "report_curves.svg").findall(".//{*}text")]
    assert {"step", "eval/accuracy (%)", f"name = {AWKWARD}", "name = _plain"} <= set(texts)


@pytest.mark.slow
def test_a_figures_band_is_the_deviation_over_seeds(tmp_path, monkeypatch):
    sweep(tmp_path, [(rate, seed, DONE, 0.1 * seed, rate + 0.2 * seed) for rate in (0.1, 0.3) for seed in range(3)])
    lines, line = [], figures._line
    monkeypatch.setattr(figures, "_line", lambda axes, *xyz, **style: lines.append(xyz) or line(axes, *xyz, **style))
    report.write(tmp_path)
    curves = [[[10, 20], [10, 30], [10, 20]], [[10, 20], [10, 50], [10, 20]]]
    np.testing.assert_allclose(lines, [*curves, [[0.1, 0.3], [30, 50], [20, 20]]])
    assert (tmp_path / "report_scores.pdf").read_bytes().startswith(b"%PDF")


def test_a_table_of_the_users_own_is_not_replaced(tmp_path):
    run(tmp_path / "one", 0.5)
    (tmp_path / "table.tex").write_text("mine")
    report.write(tmp_path)
    assert (tmp_path / "table.tex").read_text() == "mine"


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.slow
def test_tables_fit_the_terminal_and_keep_their_numbers(study, capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    report.write(study)
    lines = re.sub(r"\x1b\[\d*m", "", capsys.readouterr().out).splitlines()
    assert max(len(line) for line in lines if not line.startswith("Wrote")) <= width
    assert sum(bool(re.search(r"completed .* 0\.(99|81?|71?|5)\b", line)) for line in lines) == 21


def test_results_are_data_frames(study):
    runs, curves = expkit.results(study)
    means = runs[runs["stage"] == "finetune"].groupby(["task.simclr.temperature", "RATE"])["test/accuracy"].mean()
    assert means[0.1, 0.003] == pytest.approx(0.71) and set(runs["Experiment.batch_size"]) == {32}
    curve = curves.query("run == 'scratch/seed=0' and metric == 'eval/accuracy'")
    assert curve[["step", "value"]].values.tolist() == [[10, 0.25], [20, 0.5]]


@pytest.mark.slow
def test_settings_in_a_gin_file_are_kept_and_retrain_nothing(cli, workdir):
    swept = "SEED = 0\nExperiment.seed = %SEED\nsweep.grid = {'SEED': [0, 1]}\n"
    for decimals in (3, 4):
        Path("sweep.gin").write_text(f"{swept}report.decimals = {decimals}\nreport.metrics = ['accuracy']")
        cli(*toy("Experiment.train_steps=2", mode="train_then_eval"), "--gin_file=sweep.gin", "--jobs=2")
        ((header, row),), _ = table(workdir / "run")
        assert header == ["eval/accuracy (%)", "seeds"]
        assert re.fullmatch(rf"\d+\.\d{{{decimals}}} ± \d+\.\d{{{decimals}}}", row[0]) and row[1] == "2"
    assert len(load("run/SEED=0/run.json")["attempts"]) == 1
    assert (
        "sweep.gin:1: report.decimals must be"
        in cli(
            *toy(run_dir="other"),
            "--gin_file=sweep.gin",
            setup="open('sweep.gin', 'w').write('report.decimals = -1')",
            code=2,
        ).stderr
    )
