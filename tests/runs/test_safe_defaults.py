"""Refusals and renames that keep a secret, a mirror or an edited model from being lost or passed on."""

import zipfile
from pathlib import Path

import pytest

import expkit
from expkit.config import secrets
from expkit.runs import seal
from tests.jobs.test_functions import one


@pytest.mark.parametrize(
    "line",
    [
        "password = 'hunter2'",
        "login(api_key='k3y')",
        "URL = 'https://ann:pw@host/x'",
        "URL = f'https://ann:pw@host/{name}'",
        "x = 1  # HF_TOKEN=abc123",
    ],
)
def test_a_secret_in_a_module_is_found(line):
    with pytest.raises(expkit.UsageError, match=r"own\.py:2 seems to hold a secret"):
        secrets.require_none_in("own.py", f"import os\n{line}\n".encode())
    secrets.require_none_in("own.py", f"import os\n{line}  # Not a secret\n".encode())


@pytest.mark.parametrize(
    "line",
    [
        "login(token=token, password=self.password)",
        "encode(pad_token=0, mask_token=size+1, name='x')",
        "password = os.environ['PASSWORD']",
        "url = f'https://{user}:{password}@host'",
        "url = 'https://%s:%s@host' % login",
        "headers = {'Authorization': 'Bearer ' + token}",
        "'''Set HF_TOKEN=... or pass api_key='<your key>'.'''",
    ],
)
def test_code_that_only_passes_a_secret_on_is_accepted(line):
    assert secrets.require_none_in("own.py", f"{line}\n".encode()) is None


def test_a_job_with_a_secret_in_its_code_stores_nothing(workdir):
    with pytest.raises(expkit.UsageError, match=r"one_job\.py:6 seems to hold a secret"):
        one("password = 'hunter2'", "Job.mirror = 'drive'")
    assert not Path("run").exists() and not Path("drive").exists()


@pytest.mark.parametrize("mirror", ["mnt/nas/backup", "mnt/usb/runs/backup", "drive/MyDrive/backup"])
def test_a_mirror_on_a_disk_that_may_not_be_mounted_is_refused_until_it_is_made(workdir, mirror):
    Path("mnt/nas").mkdir(parents=True)
    with pytest.raises(expkit.UsageError, match="a disk is not mounted"):
        one("pass", f"Job.mirror = '{mirror}'")
    assert not Path("run").exists() and not Path(mirror).exists()
    Path(mirror).mkdir(parents=True)
    one("pass", f"Job.mirror = '{mirror}'")
    assert Path(mirror, "run/run.json").exists()


def test_a_keras_file_is_kept_only_if_it_has_been_edited(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
    seal.add(path)
    seal.keep_if_edited(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "mine")
    edited = path.read_bytes()
    seal.keep_if_edited(path)
    assert {own.name: own.read_bytes() for own in tmp_path.iterdir()} == {"model.kept-1.keras": edited}


def test_a_report_finds_the_default_directory_that_the_same_flags_train(workdir):
    for bindings in (["job.single.rate = 2"], ["job.single.rate = 2", "sweep.seeds = 2"]):
        body, options = "return {'loss': rate}", {"signature": ", rate: int = 1", "run_dir": None}
        one(body, *bindings, **options)
        reported = one(body, *bindings, "report.decimals = 1", **options, mode="report")
        assert list(reported.values()) == [2] * len(bindings)


@pytest.mark.parametrize("name", ["report.html", "report.csv"])
def test_a_report_does_not_replace_someone_elses_file_in_a_plain_folder(workdir, name):
    one("return {'loss': 1}")
    Path(name).write_text("mine")
    with pytest.raises(expkit.UsageError, match=f"would replace .*{name}"):
        expkit.run(mode="report", run_dir=".")
    assert Path(name).read_text() == "mine"
