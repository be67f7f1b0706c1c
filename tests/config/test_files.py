"""Gin files as people save them, and where includes and imports are found."""

import sys
from pathlib import Path

import pytest

from tests.config.configs import digest, extend, load, refusal, values, write

TEXT = "# Größe\ninclude 'simclr.gin'\n\nExperiment.seed = 3  # é\nmodel.convnet.widths = [\n    4, 5,\n    6,\n]\n"
SAVED = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace("    ", "\t").replace(" = ", "\t=\t").encode(),
    "indented": TEXT.replace("Experiment", "\tExperiment").encode(),
    "Latin-1 comments": TEXT.encode("latin-1"),
    "no last newline": TEXT.rstrip().encode(),
    "trailing blanks": (TEXT.replace("\n", " \t\n") + "\n  \n  ").encode(),
    "block": TEXT.replace("Experiment.seed", "Experiment:\n  seed").encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_means_the_same_however_it_was_saved(content):
    Path("saved.gin").write_bytes(content)
    assert digest(files=["saved.gin"]) == digest("Experiment.seed = 3", "model.convnet.widths = [4, 5, 6]")


@pytest.mark.parametrize("content", [TEXT.encode("utf-16"), "Experiment.mirror = 'Größe'".encode("latin-1")])
def test_another_encoding_is_refused_where_it_matters(content):
    Path("saved.gin").write_bytes(content)
    assert "Save the file as UTF-8" in refusal(files=["simclr.gin", "saved.gin"])


def test_an_empty_file_is_refused():
    assert "overrides.gin: this file is empty" in refusal(files=["simclr.gin", write("overrides.gin", "")])


def test_home_and_spaces_in_paths(workdir, monkeypatch):
    monkeypatch.setenv("HOME", str(workdir / "my home"))
    write("my home/my base.gin", "include 'simclr.gin'\nExperiment.mirror = '~/my copy'")
    write("my home/top.gin", "include '~/my base.gin'")
    assert load(files=["~/top.gin"]).root().mirror == workdir / "my home/my copy"


@pytest.mark.parametrize("folder", [".", "project", "project/parts", "elsewhere"])
def test_nested_includes_resolve_alike_from_any_directory(workdir, monkeypatch, folder):
    write("project/top.gin", "include 'parts/middle.gin'")
    write("project/parts/middle.gin", "include 'simclr.gin'\ninclude 'seed.gin'")
    write("project/parts/seed.gin", "Experiment.seed = 7")
    write("elsewhere/seed.gin", "Experiment.seed = 1")
    monkeypatch.chdir(folder)
    assert load(files=[workdir / "project/top.gin"]).root().seed == 7


def test_a_missing_file_lists_where_it_was_sought(workdir):
    message = refusal(files=[write("project/top.gin", "include 'absent.gin'")])
    for place in (workdir / "project/absent.gin", workdir / "absent.gin", "gin_configs/absent.gin"):
        assert str(place) in message


def test_an_include_cycle_is_named(workdir):
    write("a.gin", "include 'b.gin'")
    write("b.gin", "\ninclude 'a.gin'")
    assert f"include cycle: {workdir}/a.gin -> {workdir}/b.gin -> {workdir}/a.gin" in refusal(files=["a.gin"])


def test_a_file_may_extend_the_shipped_config_of_its_own_name():
    write("simclr.gin", "include 'simclr.gin'\nExperiment.seed = 4")
    assert load().root().seed == 4


MODULE = "import expkit\n@expkit.register('model', 'own')\ndef {}(shape, /, width={}): pass"
USE = "include 'simclr.gin'\nimport own\ntask.simclr.encoder = @model.own"


def test_each_config_gets_the_module_beside_it_as_it_is_now():
    path = sys.path[:]
    for folder, name, width in (("a", "first", 1), ("b", "first", 2), ("a", "first", 3), ("a", "other", 4)):
        write(f"{folder}/own.py", MODULE.format(name, width))
        assert values(load(files=[write(f"{folder}/x.gin", USE)]))["model.own.width"] == str(width)
    assert sys.path == path


def test_a_component_that_an_edit_removed_is_gone():
    write("own.py", MODULE.format("first", 1))
    load(USE, files=[])
    write("own.py", "")
    assert "nothing is registered as 'model.own'" in refusal(USE, files=[])


def test_a_module_that_fails_is_reported_and_can_be_mended():
    source = "import gin\n@gin.configurable\ndef helper(size=1): pass\n"
    write("own.py", source + "1 / 0")
    assert "own.py:4: ZeroDivisionError" in refusal(files=extend("import own"))
    write("own.py", source)
    load(files=extend("import own"))


def test_a_module_cannot_take_the_name_of_a_loaded_one():
    write("json.py", "")
    assert "Rename your file" in refusal("import json")
