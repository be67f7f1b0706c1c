"""Whose a copy in a mirror is, and who may write to it. The runs are written without training."""

import dataclasses
import errno
import json
import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import expkit
from expkit.runs import continuing, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.record import Record
from tests.report import written


@pytest.fixture(autouse=True)
def hosts(workdir, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: Project.host)


@dataclasses.dataclass
class Project:
    """A project on a machine of its own, whose data is in its folder."""

    machine: str
    folder: str
    rate: float = 0.1
    data: str = "cats"
    data_folder: str = ""
    host = ""

    @property
    def run(self):
        return RunDirectory(f"{self.folder}/runs/r")

    @property
    def inputs(self):
        path = repr(self.data_folder or f"{self.run.path.parents[1]}/data")
        return {"rate": written.setting(repr(self.rate)), "dataset.own.path": written.setting(path)}

    def mirror(self, location=Path("drive")):
        Project.host = self.machine
        return Mirror(location, self.run, self.inputs, lambda _: origin.of_data(None, 5, self.data))

    def train(self, restart=False):
        """Fetches the run or else begins one, as a trainer does, and returns its id."""
        mirror = self.mirror()
        if restart:
            continuing.restart(self.run, mirror)
        self.run.adopt()
        if mirror.is_ahead():
            mirror.pull()
        record = Record.read(self.run) if self.run.exists() else Record()
        record.settings = self.inputs | origin.of_data(None, 5, self.data)
        record.begin_attempt(record.step, {"host": self.machine})
        record.write(self.run)
        mirror.push()
        return record.id

    def lose_disk(self):
        shutil.rmtree(self.folder)

    def save(self, mirror, step):
        dataclasses.replace(Record.read(self.run), step=step).write(self.run)
        mirror.push()


def copied(folder="drive"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("new_folder", ["first", "elsewhere/first"])
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("difference", [{"rate": 0.2}, {"data": "dogs"}])
def test_another_project_leaves_a_copy_as_it_is(difference, restart, new_folder):
    own = (first := Project("a", "first")).train()
    first.lose_disk()
    before, second = copied("drive/r"), Project("b", "second", **difference)
    other = second.train(restart)
    assert other != own and copied("drive/r") == before
    second.lose_disk()
    assert (Project("c", new_folder).train(), second.train()) == (own, other)


@pytest.mark.parametrize("difference", [{"rate": 0.2}, {"data": "dogs"}])
def test_a_restart_at_the_same_path_of_another_machine_leaves_the_copy(difference):
    own = (first := Project("a", "workspace")).train()
    first.lose_disk()
    other = Project("b", "workspace", **difference).train(restart=True)
    first.lose_disk()
    assert Project("c", "workspace").train() == own != other


@pytest.mark.parametrize("new_folder", ["first", "elsewhere/first"])
@pytest.mark.parametrize(("rate", "restart"), [(0.1, False), (0.1, True), (0.2, False), (0.2, True)])
def test_a_twin_project_may_continue_a_copy_but_never_replaces_it(rate, restart, new_folder):
    own = (first := Project("a", "first")).train()
    first.lose_disk()
    assert Project("b", "second").train() == own
    Project("b", "second", rate).train(restart)
    mirror = Project("c", new_folder).mirror()
    assert (mirror.record().id, mirror.record().settings["rate"]["value"]) == (own, "0.1")


def test_a_job_does_not_fetch_what_its_launcher_has_restarted():
    (first := Project("a", "first")).train()
    first.lose_disk()
    launcher = Project("login", "moved")
    continuing.restart(launcher.run, launcher.mirror())
    assert not Project("node", "moved").mirror().is_ahead()


def test_a_folder_of_the_users_is_not_written_to():
    Path("drive/r").mkdir(parents=True)
    Path("drive/r/run.json").write_text("mine")
    Project("a", "first").train()
    assert copied("drive/r") == {Path("drive/r/run.json"): b"mine"}


@pytest.mark.parametrize("call", ["cat_file", "ls"])
def test_an_error_is_not_taken_for_an_empty_mirror(monkeypatch, call):
    (project := Project("a", "first")).train()
    project.lose_disk()
    before = copied()

    def failing(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(LocalFileSystem, "info", failing)
    monkeypatch.setattr(LocalFileSystem, call, failing)
    with pytest.raises(expkit.RunError, match=r"could not be read: OSError"):
        project.train()
    assert copied() == before


def test_a_restart_that_fails_leaves_the_copy_whole(monkeypatch):
    own = (project := Project("a", "first")).train()
    with monkeypatch.context() as patch, pytest.raises(expkit.RunError, match="could not be written"):
        patch.setattr(LocalFileSystem, "isfile", lambda _, path: "drive" not in path)  # As after an error of `stat`.
        project.train(restart=True)
    project.lose_disk()
    assert project.train() == own


def test_a_later_trainer_fences_out_the_earlier():
    (first := Project("a", "first", data_folder="/data")).train()
    first.save(earlier := first.mirror(), 10)
    shutil.copytree("first", "second")
    second = Project("b", "second", data_folder="/data")
    second.save(later := second.mirror(), 20)
    before = copied()
    for write in (lambda: first.save(earlier, 30), earlier.set_aside):
        with pytest.raises(expkit.RunError, match="Another trainer has taken over"):
            write()
    assert copied() == before
    second.save(later, 40)
    assert json.loads(Path("drive/r/mirror.json").read_text())["record"]["step"] == 40


def test_a_later_trainer_is_refused_once_it_sees_the_earlier_at_work():
    (first := Project("a", "first", data_folder="/data")).train()
    first.save(earlier := first.mirror(), 10)
    shutil.copytree("first", "second")
    later = Project("b", "second", data_folder="/data").mirror()
    assert not later.is_ahead()
    first.save(earlier, 20)
    with pytest.raises(expkit.UsageError, match="Another trainer is writing"):
        later.push()
    first.save(earlier, 30)


def test_two_projects_that_start_at_once_get_a_copy_each():
    projects = Project("a", "first"), Project("b", "second", rate=0.2)
    mirrors = [project.mirror() for project in projects]
    assert not any(mirror.is_ahead() for mirror in mirrors)
    for project, mirror in zip(projects * 2, mirrors * 2, strict=True):
        written.run(project.run.path, 0.5)
        mirror.push()
    assert len(list(Path("drive").glob("*/run.json"))) == 2


def test_the_secrets_of_a_url_are_no_part_of_the_copy_or_of_any_message(caplog, monkeypatch):
    class Vault(MemoryFileSystem):
        protocol, store, pseudo_dirs = "vault", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("@")[2])

    def failing(*_, **__):
        raise PermissionError("me:canary2@host/runs?sig=canary2 was refused")

    fsspec.register_implementation("vault", Vault, clobber=True)
    url, project = "vault://me:canary{0}@host/runs?sig=canary{0}", Project("a", "first")
    written.run(project.run.path, 0.5)
    project.mirror(url.format(1)).push()
    project.lose_disk()
    project.mirror(url.format(2)).pull()
    assert project.run.exists()
    monkeypatch.setattr(Vault, "cat_file", failing)
    with pytest.raises(expkit.RunError) as caught:
        project.mirror(url.format(2)).pull()
    stored = {name: file.getvalue() for name, file in Vault.store.items()}
    assert "canary" not in repr([stored, copied("first"), caplog.text, caught.value, caught.value.__cause__])
