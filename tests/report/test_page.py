"""report.html in a real browser."""

import json

import pytest
from selenium.webdriver.support.ui import Select, WebDriverWait

from expkit import report
from expkit.runs.record import Record
from tests.report.browser import BROWSER, DRIVER, chromium
from tests.report.written import run, sweep

pytestmark = pytest.mark.skipif(not (BROWSER and DRIVER), reason="chromium and chromedriver are not on PATH")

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
    assert [request["request"]["url"] for request in requests if request["documentURL"] == address] == [address]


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
