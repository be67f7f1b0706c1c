"""Secrets reach their components, and nothing that is stored or sent."""

import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import expkit
from expkit import experiment
from expkit.config import secrets, settings, spec, syntax
from expkit.runs.record import Record
from expkit.runtime import process_state
from tests.runs_on_disk import TOY, holding, load, trials
from tests.studies import fakes
from tests.studies.fakes import world

__all__ = ["world"]

MODULE = """
import gin
import expkit
from expkit.parameters import NotSecret, Secret
from tests.toy import blobs

RECEIVED = {}

@gin.configurable
def login(password=None):
    RECEIVED["login"] = password

@expkit.register("dataset")
def private(
    token: str | None = None,
    phrase: Secret[str] | None = None,
    url: str = "",
    options: dict | None = None,
    rare_token: NotSecret[str] = "",
):
    RECEIVED.update(token=token, phrase=phrase, url=url, options=options)
    login()
    return blobs()

@expkit.register("action", operating=True)
class refused(expkit.Action):
    def __call__(self, results, control):
        raise ValueError(f"{RECEIVED} were refused")
"""
BASE = f"include {str(TOY)!r}\nimport private\nExperiment.train_data = @dataset.private\nExperiment.train_steps = 2\n"
EVERY_KIND = [
    "dataset.private.token = 'canary-token-1'",
    'WORDS = "canary isn\'t 2"',
    "dataset.private.phrase = %WORDS",
    "dataset.private.url = 'https://ann:canary-3@host.invalid/x?id=7&sig=canary4canary4canary4'",
    "dataset.private.options = {'secret': 'canary-5', 'region': 'eu'}",
    "login.password = 'canary-6'",
]
RECEIVED = {
    "token": "canary-token-1",
    "phrase": "canary isn't 2",
    "url": "https://ann:canary-3@host.invalid/x?id=7&sig=canary4canary4canary4",
    "options": {"secret": "canary-5", "region": "eu"},
    "login": "canary-6",
}


@pytest.fixture(autouse=True)
def project(workdir):
    Path("private.py").write_text(MODULE)
    Path("private.gin").write_text(BASE)


def loaded(*bindings, files=("private.gin",), opens=False):
    with process_state.restored(), spec.load(syntax.read(files, bindings), experiment.COMPONENT) as checked:
        if opens:
            checked.root().train_data()
        return checked


def received():
    return sys.modules["private"].RECEIVED


def test_a_component_gets_its_secrets_and_the_stored_forms_have_none():
    checked = loaded(*EVERY_KIND, opens=True)
    assert received() == RECEIVED
    assert "canary" not in f"{checked.settings}{checked.text(defaults=True)}"
    assert checked.settings["dataset.private.url"]["value"] == "'https://ann:***@host.invalid/x?id=7&sig=***'"
    assert not [name for name in os.environ if name.startswith(secrets.PREFIX)]


def test_a_secret_is_no_part_of_the_identity_but_the_rest_of_its_url_is():
    def differs(one, other):
        old, new = loaded(*one).settings, loaded(*other).settings
        assert bool(settings.changes(old, new)) == (settings.digest(old) != settings.digest(new))
        return bool(settings.changes(old, new))

    assert not differs(EVERY_KIND, [text.replace("canary", "other") for text in EVERY_KIND])
    assert not differs([], EVERY_KIND[:3])
    assert differs(EVERY_KIND, [text.replace("id=7", "id=8") for text in EVERY_KIND])
    assert differs(["dataset.private.rare_token = 'x-1'"], ["dataset.private.rare_token = 'x-2'"])


def test_a_stored_config_takes_each_secret_from_the_environment_or_names_its_variable(monkeypatch):
    Path("stored.gin").write_text(loaded(*EVERY_KIND).text(defaults=False))
    loaded(files=["stored.gin"]).root()  # Loading a model does no more.
    for variable, value in {
        "DATASET_PRIVATE_TOKEN": RECEIVED["token"],
        "WORDS": RECEIVED["phrase"],
        "DATASET_PRIVATE_URL": RECEIVED["url"],
        "DATASET_PRIVATE_OPTIONS_SECRET": "canary-5",
        "PRIVATE_LOGIN_PASSWORD": "canary-6",
    }.items():
        with pytest.raises(expkit.UsageError, match=rf"stored.gin:\d+: .* variable EXPKIT_SECRET_{variable} "):
            loaded(files=["stored.gin"], opens=True)
        monkeypatch.setenv(secrets.PREFIX + variable, value)
    received().clear()
    loaded(files=["stored.gin"], opens=True)
    assert received() == RECEIVED


def test_the_environment_may_give_a_password_alone_but_not_another_address(monkeypatch):
    binding = "dataset.private.url = 'https://ann:***@host.invalid/x'"
    monkeypatch.setenv("EXPKIT_SECRET_DATASET_PRIVATE_URL", "p@ss")
    loaded(binding, opens=True)
    assert received()["url"] == "https://ann:p@ss@host.invalid/x"
    monkeypatch.setenv("EXPKIT_SECRET_DATASET_PRIVATE_URL", "https://ann:pw@host.invalid/other")
    with pytest.raises(expkit.UsageError, match="needs a secret"):
        loaded(binding, opens=True)


def test_a_default_that_is_a_secret_is_not_spelt_out():
    Path("private.py").write_text(MODULE.replace("token: str | None = None", "token: str = 'canary-7'", 1))
    checked = loaded(opens=True)
    assert received()["token"] == "canary-7" and "canary" not in f"{checked.settings}{checked.text(defaults=True)}"


def test_work_for_a_queue_is_pickled_without_secrets():
    loaded(*EVERY_KIND)
    with process_state.restored():
        content = pickle.dumps(secrets.Sealed(partial(list, [*EVERY_KIND, RECEIVED])))
        assert b"canary" not in content and pickle.loads(content)() == [*EVERY_KIND, RECEIVED]
    assert pickle.loads(content)()[0] == "dataset.private.token = '***'"


def test_a_study_stores_no_secret_in_its_command_its_configs_or_its_names(world):
    urls = [f"https://host.invalid/{name}?sig=canary-{name}" for name in "ab"]
    fakes.write(first=f"sweep.grid = {{'dataset.number.url': {urls}}}", paper="study.parts = ['first.gin']")
    Path("method.py").write_text(Path("method.py").read_text().replace("path: Path)", "path: Path, url='', token='')"))
    expkit.run("paper.gin", ["*:dataset.number.token='canary-8'"], run_dir="runs/it")
    assert len(trials("runs/it/first")) == 2 and holding("canary", "runs") == []
    world.trained()
    expkit.run("paper.gin", ["*:dataset.number.token='other-9'"], run_dir="runs/it")
    assert world.trained() == []
    with pytest.raises(expkit.UsageError, match="is a secret, so its values cannot tell runs apart"):
        expkit.run("base.gin", ["sweep.grid = {'dataset.number.token': ['a-1', 'a-2']}"])
    Path("second.gin").write_text("include 'base.gin'\ndataset.number.token = 'b-1'\n")
    with pytest.raises(expkit.UsageError, match="other runs have another secret"):
        expkit.run("paper.gin", ["first:dataset.number.token='a-1'", "study.parts = ['first.gin', 'second.gin']"])


def test_a_record_of_format_1_loses_its_secrets_as_it_is_read():
    stored = load(next(Path(__file__).parents[1].glob("release/stored/**/run.json")))
    for key, value in {"dataset.x.token": "'canary-1'", "action.mlflow.uri": "'http://a:canary@host'"}.items():
        stored["settings"][key] = {"value": value, "role": "training", "default": False}
    stored["attempts"][-1] |= {
        "command": ["expkit", "--gin_bindings=dataset.x.token='canary-1'"],
        "git": {"commit": "abc", "diff": "-HF_TOKEN=\n+HF_TOKEN=canary-2\n"},
        "changes": [{"key": "dataset.x.token", "old": "'canary-0'", "new": "'canary-1'", "role": "training"}],
    }
    record = Record.parse(stored, "run.json")
    assert "canary" not in repr(record) and record.settings["action.mlflow.uri"]["value"] == "'http://a:***@host'"


@pytest.mark.slow
def test_no_file_of_a_run_its_export_report_mirror_or_tracker_has_a_canary(monkeypatch, capsys):
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", *arguments], check=True)

    Path(".env").write_text("ANYTHING=\n")
    Path("private.gin").write_text(f"{BASE}WORDS = 'canary committed'\n")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "First")
    Path(".env").write_text("ANYTHING=canary-env\n")
    Path("private.gin").write_text(BASE + "\n".join(EVERY_KIND[1:]) + "\nExperiment.seed = 5\n")
    Path("private.py").write_text(f"{MODULE}# Edited.\n")
    bindings = [EVERY_KIND[0], "Experiment.mirror = 'out/drive'", "Experiment.eager = True"]
    tracked = ["Experiment.actions = [@action.mlflow]", "action.mlflow.uri = 'sqlite:///out/mlflow.db'"]
    monkeypatch.setattr(sys, "argv", ["expkit", *(f"--gin_bindings={text}" for text in [*bindings, *EVERY_KIND])])

    with pytest.raises(ValueError, match="canary"):
        expkit.run("private.gin", [*bindings, "Experiment.actions = [@action.refused]"], run_dir="out/run")
    assert "were refused" in load("out/run/run.json")["message"] and holding("canary", "out") == []
    expkit.run("private.gin", [*bindings, *tracked], run_dir="out/run")
    expkit.run(mode="export", run_dir="out/run", output="out/published")
    expkit.run(mode="report", run_dir="out")

    assert holding("canary", "out") == [] and "canary" not in "".join(capsys.readouterr())
    assert {"out/mlflow.db", "out/report.html", "out/published/saved_model/operative_config.gin"} <= set(
        holding("host.invalid", "out")
    )
    assert holding("host.invalid", "out/drive")
    diff = load("out/run/run.json")["attempts"][-1]["git"]["diff"]
    assert "+Experiment.seed = 5" in diff and "+# Edited." in diff and "ANYTHING" not in diff
