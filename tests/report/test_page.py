"""report.html in a real browser."""

import csv
import io
import itertools
import json

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver.support.ui import Select, WebDriverWait

from expkit import report
from expkit.report.draws import Draws, repeat
from expkit.report.intervals import difference
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.storage.spreadsheet import csv_file
from tests.report.browser import BROWSER, DRIVER, chromium
from tests.report.written import predicting_study, run, study, sweep

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (BROWSER and DRIVER), reason="chromium and chromedriver are not on PATH"),
]

CSS = "css selector"


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the folder's report. Afterwards, the page must have logged no error and requested only itself."""
    address = (tmp_path / "report.html").as_uri()

    def visit():
        report.write(tmp_path)
        browser.get(address)

    yield visit
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    asked = {request["request"]["url"] for request in requests if request["documentURL"].startswith(address)}
    assert {url for url in asked if not url.startswith(("data:", "blob:"))} == {address}


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)", selector
    )


def points(browser, selector):
    script = "return document.querySelector(arguments[0]).data.map(trace => [trace.x, trace.y])"
    pairs = (pair for x, y in browser.execute_script(script, selector) for pair in zip(x, y, strict=True))
    return sorted(pair for pair in pairs if pair[0] is not None)


def test_sorting_plotting_filtering_and_differences(browser, visit, tmp_path):
    done = "completed"
    trials = [(10, 0, done, 1, -2), (9, 0, done, 2, 10), (1e-05, 0, "pruned", 9), (0.5, 0, None)]
    sweep(tmp_path, trials)
    visit()
    assert points(browser, "#effects .plot") == [(1e-05, 9), (9, 10), (10, -2)]
    assert points(browser, ".curves .plot") == [(10, 1), (10, 2), (10, 9), (20, -2), (20, 10)]
    assert len(texts(browser, "#effects .point")) == 3 and texts(browser, ".curves .js-line")

    rate, score = browser.find_elements(CSS, "#runs th")[3:5]
    rate.click()
    assert texts(browser, "#runs td:nth-child(4)") == ["1e-05", "0.5", "9", "10"]
    score.click()
    score.click()
    assert texts(browser, "#runs td:nth-child(5)") == ["10", "(9)", "-2", ""]

    Select(browser.find_elements(CSS, "#differences select")[1]).select_by_index(1)
    assert texts(browser, "#differences tbody td")[:6] == ["RATE", "10", "9", "Experiment.learning_rate", "10", "9"]

    browser.find_element(CSS, "#filter").send_keys("RATE=9")
    WebDriverWait(browser, 30, 0.1).until(lambda _: points(browser, "#effects .plot") == [(9, 10)])
    Select(browser.find_element(CSS, ".curves select")).select_by_visible_text("train/total_loss")
    assert points(browser, ".curves .plot") == [(10, 1), (20, 0.5)]


def test_markup_stays_text_and_parents_are_named(browser, visit, tmp_path):
    name, value = "<script>window.ran=1<b>%{y}&lt;", "'</script><i>x</i><img src=x onerror=window.ran=1>'"
    parent = run(tmp_path / name, 0.5, metric="eval/<b>m", settings={"a.<b>k": value})
    origin = {"run_dir": "moved/since", "run_id": Record.read(parent).id, "step": 10}
    run(tmp_path / "child", 0.9, metric="eval/<b>m", settings={"a.<b>k": "'y'"}, parent=origin)
    visit()
    assert browser.execute_script("return window.ran") is None
    assert texts(browser, "#runs td:first-child") == [name, "child"]
    assert texts(browser, "#parents td") == ["child", name, "10"]
    assert value in texts(browser, "#effects .xtick") and texts(browser, "#effects .xtitle") == ["a.<b>k"]
    assert value in texts(browser, "#differences td") and f"<b>k={value}" in texts(browser, "#legend span")
    browser.execute_script("Plotly.Fx.hover(document.querySelector('.curves .plot'), {xval: 10, yval: 0.5})")
    WebDriverWait(browser, 30, 0.1).until(lambda _: name in texts(browser, ".hovertext .line"))


def test_a_long_table_is_folded_but_sorted_and_plotted_whole(browser, visit, tmp_path):
    sweep(tmp_path, [*((rate, 0, None) for rate in range(104)), (104, 0, "completed", 0.5)])
    visit()
    visible = "return [...document.querySelectorAll('#runs tbody tr')].filter(row => row.offsetParent).length"
    assert browser.execute_script(visible) == 100 and points(browser, "#effects .plot") == [(104, 0.5)]
    browser.find_elements(CSS, "#runs th")[4].click()
    assert browser.find_element(CSS, "#runs td").text == "RATE=104,seed=0"
    browser.find_element(CSS, "#unfold").click()
    assert browser.execute_script(visible) == 105


def test_a_sweep_without_numbers_has_a_page(browser, visit, tmp_path):
    sweep(tmp_path, [(1, 0, None), (2, 0, None)])
    visit()
    assert texts(browser, ".badge") == ["2 not started"] and texts(browser, "#differences tbody td")[0] == "RATE"


def listed(browser):
    return texts(browser, "#runs tbody tr:not([hidden]) .name")


def colours(browser):
    script = """return Object.fromEntries([...document.querySelectorAll('#runs tbody tr')].map(
        row => [row.cells[0].textContent, row.cells[0].style.getPropertyValue('--colour')]))"""
    return browser.execute_script(script)


def wait(browser, condition):
    WebDriverWait(browser, 30, 0.05).until(lambda _: condition())


def rates(folder):
    trials = [
        (rate, seed, "completed", 0.002, score + seed / 100)
        for rate, score in {1e-4: 0.6, 1.5e-4: 0.7, 0.01: 0.8}.items()
        for seed in (0, 1)
    ]
    sweep(folder, [*trials, (1, 0, "failed")])


def test_filters_compare_values_and_count(browser, visit, tmp_path):
    rates(tmp_path)
    visit()
    expected = {
        "0.0001": "2 of 7 runs",
        "rate=1e-4|0.01": "4 of 7 runs",
        "RATE < 0.001 accuracy >= 0.7": "2 of 7 runs",
        "status=failed or seed!=0 and RATE>0.001": "2 of 7 runs",
        "batch_size=32": "6 of 7 runs",
        "RATE=0.01,seed=1": "1 of 7 runs",
        "rat=1": 'There is no setting or metric "rat"',
    }
    for text, count in expected.items():
        browser.execute_script("setView('filter', arguments[0])", text)
        assert texts(browser, "#count") == [count], text
        assert len(listed(browser)) == (int(count[0]) if count[0].isdigit() else 0)


def test_tags_and_notes_stay_text_and_can_be_filtered_on(browser, visit, tmp_path):
    rates(tmp_path)
    note = "=1+1 <img src=x onerror=alert(1)> </script> for the Workshop"
    (tmp_path / "RATE=0.01,seed=1/marks.json").write_text(json.dumps({"tags": ["good", "v2"], "notes": [note]}))
    visit()
    assert note in texts(browser, "#runs td") and "'=1+1" in (tmp_path / "report.csv").read_text()
    for text, count in {"tag=good": 1, "tags=goo": 0, "tag!=v2": 6, "note=workshop": 1, "workshop": 1}.items():
        browser.execute_script("setView('filter', arguments[0])", text)
        assert texts(browser, "#count") == [f"{count} of 7 runs"], text


def test_picks_keep_their_colours_and_the_url_is_the_view(browser, visit, tmp_path):
    rates(tmp_path)
    visit()
    before = colours(browser)
    browser.find_elements(CSS, "#runs th")[5].click()
    browser.find_elements(CSS, "#runs th")[5].click()
    assert listed(browser)[0] == "RATE=0.01,seed=1" and colours(browser) == before

    browser.find_element(CSS, "#seeds td input").click()
    browser.find_element(CSS, "#runs td input").click()
    assert [y for x, y in points(browser, ".curves .plot") if x == 20] == [0.6, 0.61, 0.81]
    picked = colours(browser)["RATE=0.01,seed=1"]
    browser.find_element(CSS, "#seeds td input").click()
    assert colours(browser)["RATE=0.01,seed=1"] == picked

    Select(browser.find_element(CSS, ".curves select")).select_by_visible_text("train/total_loss")
    browser.find_element(CSS, ".curves input").click()
    address = browser.current_url
    browser.back()
    browser.back()
    wait(browser, lambda: points(browser, ".curves .plot") == [(10, 0.002), (20, 0.81)])
    assert texts(browser, ".curves option:checked")[0] == "eval/accuracy"
    assert not browser.find_element(CSS, ".curves input").is_selected()
    browser.find_element(CSS, ".curves input").click()
    assert {"0.005", "0.05", "0.5"} <= set(texts(browser, ".curves .ytick"))

    browser.get("about:blank")
    browser.get(address)
    assert points(browser, ".curves .plot") == [(10, 1), (20, 0.5)] and listed(browser)[0] == "RATE=0.01,seed=1"
    assert browser.find_element(CSS, "#runs td input").is_selected()


def test_a_run_opens_to_all_that_it_has(browser, visit, tmp_path):
    study(tmp_path)
    child = "finetune/t=0.1,r=.03,seed=0"
    Image.new("RGB", (7, 5)).save(png := io.BytesIO(), "PNG")
    files = {"eval/matrix.png": png.getvalue(), "eval/per_class.csv": b"class,recall\n<b>cat,0.5\n"}
    Results(RunDirectory(tmp_path / child)).write(20, {"eval/accuracy": 0.7}, files)
    failed, error = (
        RunDirectory(tmp_path / "scratch/seed=0"),
        "InvalidArgumentError: Graph execution error:\n" + "  File x\n" * 900 + "Bad <shape>\n [[node]]",
    )
    (record := Record.read(failed)).end_attempt("failed", error)
    record.write(failed)
    failed.logs.mkdir()
    (failed.logs / "train.log").touch()
    visit()
    assert "Graph execution error: ... Bad <shape>" in texts(browser, "#notes li")[-1]

    browser.find_elements(CSS, "#runs .name")[listed(browser).index(child)].click()
    config = texts(browser, "#run .config td")
    assert (
        dict(zip(config[::2], config[1::2], strict=True)).items()
        >= {"Experiment.batch_size": "32", "RATE": "0.03"}.items()
    )
    assert (
        texts(browser, "#run .detail td") == ["<b>cat", "0.5"] and texts(browser, "#run .attempts td")[0] == "completed"
    )
    wait(browser, lambda: browser.find_element(CSS, "#run img").get_property("naturalWidth") == 7)
    browser.find_element(CSS, "#run .lineage .name").click()
    assert texts(browser, "#run h1") == ["pretrain/t=0.1,seed=0"] and child in texts(browser, "#run .lineage .name")
    browser.find_element(CSS, "#run header button").click()

    browser.find_elements(CSS, "#runs .name")[listed(browser).index("scratch/seed=0")].click()
    assert texts(browser, "#run pre") == [error]
    assert browser.find_element(CSS, "#run p a").get_property("href") == (failed.logs / "train.log").as_uri()


def test_columns_are_chosen_and_tables_and_plots_are_saved(browser, visit, tmp_path):
    run(tmp_path / "=one", 0.1, 0.123456789, rate=1)
    run(tmp_path / "two", 0.2, 0.3, rate=2)
    visit()
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path / ".saved")}
    )
    browser.find_element(CSS, "#columns summary").click()
    browser.find_element(CSS, "#columns input[value=status]").click()
    assert not browser.find_element(CSS, "#runs td:nth-child(2)").is_displayed()
    assert browser.find_element(CSS, "#runs td").value_of_css_property("position") == "sticky"
    browser.find_element(CSS, "[data-table=runs]").click()
    browser.execute_script("document.querySelector('.curves [data-title=\"Save as SVG\"]').click()")
    table, plot = tmp_path / ".saved/runs.csv", tmp_path / ".saved/eval_accuracy.svg"
    wait(browser, lambda: all(file.exists() and file.stat().st_size for file in (table, plot)))
    first = next(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert (first["run"], first["eval/accuracy"]) == ("'=one", "0.123456789") and "status" not in first
    assert "learning_rate=2" in plot.read_text()


def test_any_pair_has_the_interval_that_the_files_would_give_it(browser, visit, tmp_path):
    predicting_study(tmp_path)
    visit()
    stated = texts(browser, "#contrasts td")
    assert stated[:2] == ["finetune", "scratch"] and "includes zero" in stated[-1]
    assert texts(browser, "#chosen tr:last-child td")[1:] == stated[3:]

    comparison, known = report.read(tmp_path), Draws()
    for metric in ("test/auc", "eval/accuracy"):
        for pair in itertools.combinations(range(len(comparison.groups)), 2):
            sides = [comparison.groups[place] for place in pair]
            values = ({repeat(own): own.last[metric].value for own in side.runs} for side in sides)
            expected = difference(*values, [known.of(side, [metric])[0] for side in sides])
            found = browser.execute_script("return interval(...arguments)", pair, metric)
            assert (found["mean"], found["margin"]) == pytest.approx(expected[:2], rel=2e-3, abs=1e-6)
            assert (found["method"], found["outlook"]) == expected[2:]
    Select(browser.find_element(CSS, "#chooser select")).select_by_visible_text("finetune, RATE=0.003, DECAY=1")
    assert texts(browser, "#chosen td")[-1] == "The interval excludes zero."


def test_the_filter_names_its_field_and_reaches_the_effects_and_means(browser, visit, tmp_path):
    predicting_study(tmp_path)
    visit()
    assert texts(browser, "#ranked td:first-child") == ["RATE", "DECAY"]
    expected = {
        "accuracy>0.99": ("0 of 15 runs", "eval/accuracy"),
        "learning_rate=0.003": ("9 of 15 runs", "Experiment.learning_rate"),
        "stage=finetune rate=0.01": ("6 of 15 runs", "stage; RATE"),
    }
    for text, (count, used) in expected.items():
        browser.execute_script("setView('filter', arguments[0])", text)
        assert texts(browser, "#count, #used") == [count, f"Filtered by {used}."]
    assert len(texts(browser, "#seeds tbody tr:not([hidden])")) == 2
    assert texts(browser, "#ranked td:first-child") == ["DECAY"]
    browser.execute_script("setView('filter', byId('filter').placeholder)")
    assert listed(browser)


def test_a_phone_shows_names_curves_and_mistakes_and_the_address_keeps_the_zoom(browser, visit, tmp_path):
    predicting_study(tmp_path / "one")
    study(tmp_path / "two")
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride", {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    )
    try:
        visit()
        assert {"one/finetune", "two/finetune"} <= set(texts(browser, "#seeds td:first-child"))
        browser.find_element(CSS, "#to-runs").click()
        name = browser.find_element(CSS, "#runs .name")
        assert name.text == "one/finetune/RATE=0.003,DECAY=0,seed=0" and name.rect["x"] + name.rect["width"] < 250
        assert browser.execute_script("return document.documentElement.scrollWidth") == 390
        name.click()
        assert texts(browser, "#run .scores td")[0] == "accuracy" and len(texts(browser, "#run .js-line")) == 6
        assert texts(browser, "#run .mistakes figure")[0].startswith("age: 71true: <b>nopredicted: yes")
        roc = browser.execute_script("return document.querySelector('#run .plot').data[1]")
        assert np.trapezoid(roc["y"], roc["x"]) == pytest.approx(float(texts(browser, "#run .scores td")[4]), abs=0.01)
        browser.find_element(CSS, "#run header button").click()
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    browser.execute_script("Plotly.relayout(document.querySelector('.curves .plot'), {'xaxis.range': [12, 15]})")
    wait(browser, lambda: "zoom0" in browser.current_url)
    browser.refresh()
    assert browser.execute_script("return document.querySelector('.curves .plot').layout.xaxis.range") == [12, 15]


def test_what_is_saved_or_sent_is_whole(browser, visit, tmp_path):
    rates(tmp_path)
    pairs = [
        ["label", "prediction", "examples"],
        *([f"c{a}", f"c{b}", str(a + b + 1)] for a in range(10) for b in range(10)),
    ]
    files = {"eval/confusion_matrix.csv": csv_file(pairs), "eval/large.png": bytes(600_000)}
    Results(RunDirectory(tmp_path / "RATE=0.01,seed=0")).write(20, {"eval/accuracy": 0.8}, files)
    (logs := tmp_path / "RATE=1,seed=0/logs").mkdir(parents=True)
    (logs / "console.log").write_text("Starting.\nError: photos/a.png cannot be read.\n")
    visit()
    assert texts(browser, "#runs td small") == ["Error: photos/a.png cannot be read."]
    browser.execute_cdp_cmd(
        "Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path / ".saved")}
    )
    browser.execute_script("document.querySelector('.curves [data-title=\"Save as SVG\"]').click()")
    browser.execute_script("setView('run', 'RATE=0.01,seed=0')")
    assert not texts(browser, "#run img") and len(texts(browser, "#run .confusion td")) == 100
    browser.find_element(CSS, "#run .matrix button").click()
    table, plot = tmp_path / ".saved/confusion_matrix.csv", tmp_path / ".saved/eval_accuracy.svg"
    wait(browser, lambda: all(file.exists() and file.stat().st_size for file in (table, plot)))
    assert list(csv.reader(table.read_text("utf-8-sig").splitlines())) == pairs
    assert plot.read_text().count("mean ± deviation of 2</text>") == 3 and "js-fill" in plot.read_text()
