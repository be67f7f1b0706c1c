"""Which code counts as the user's, what counts as an edit, and the run's copy."""

import importlib
import os
import pkgutil
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

import expkit
from expkit.config import reads
from tests.config.configs import load, refusal, write
from tests.runs.line import START, edit, expected, run


def digests(*bindings):
    return load(*bindings).code.digests


def test_every_module_that_the_config_reaches_counts():
    write("top.py", "import numpy, json, importlib\nimportlib.import_module('by_name')\nfrom pack import inner")
    write("by_name.py", "")
    write("pack/__init__.py", "")
    write("pack/inner.py", "from .deep.late import VALUE\ndef call():\n    import only_when_called")
    write("pack/deep/late.py", "VALUE = 1")
    write("only_when_called.py", "")
    write("unrelated.py", "")
    reached = {"top", "by_name", "pack", "pack.inner", "pack.deep.late", "only_when_called"}
    assert set(digests("import top")) == set(digests("import top")) == reached

    write("pack/deep/late.py", "VALUE = 2")
    load("import top")
    assert sys.modules["top"].inner.VALUE == 2


@pytest.mark.parametrize(
    ("text", "is_same"),
    [
        ('"""Doc."""\n\n\ndef f( x ):  # Why.\n    """Doc."""\n    return (x + 1.0)\n', True),
        ("\ufeffdef f(x):\r\n\treturn x + 1.\r\n", True),
        ("def f(x):\n    return x + 1\n", False),
        ("def f(x):\n    return 1.0 + x\n", False),
    ],
)
def test_only_the_syntax_tree_counts(text, is_same):
    write("own.py", "def f(x):\n    return x + 1.0\n")
    before = digests("import own")
    Path("own.py").write_bytes(text.encode())
    assert (digests("import own") == before) == is_same


def test_a_component_from_a_notebook_counts_with_what_it_uses():
    cell = "import expkit\nWIDTH = {}\nresults = []\ndef helper(): {}\n"
    cell += "@expkit.register('model')\ndef edited_in_a_cell(shape):\n    results.append(1)\n    return helper()"

    def after(*values):
        exec(cell.format(*values), {"__name__": "__main__"})
        return digests("task.simclr.encoder = @model.edited_in_a_cell")

    first = after(1, "return WIDTH")
    assert after(1, "\n    'Doc.'\n    return WIDTH") == first
    assert first not in (after(2, "return WIDTH"), after(1, "return -WIDTH"))


def test_a_module_that_the_caller_imported_before_an_edit_is_reloaded_or_refused(monkeypatch, workdir):
    source = "import expkit\n@expkit.register('model')\ndef mine(shape):\n    return {}\n"
    write("early.py", source.format(1))
    monkeypatch.syspath_prepend(workdir)
    importlib.import_module("early")
    write("early.py", source.format(2))
    assert "edited since this process imported it" in refusal("task.simclr.encoder = @model.mine")
    load("import early", "task.simclr.encoder = @model.mine")
    assert sys.modules["early"].mine(None) == 2


@pytest.fixture
def edited():
    """A finished run whose code has been edited since."""
    START.write()
    Path("line_constants.py").write_text(f"{START.constants}import pathlib\nHOME = pathlib.Path(__file__).parent\n")
    run()
    return edit(START, weight=1.5, scale=2.0)


@pytest.mark.slow
def test_a_replay_load_and_a_watcher_use_the_copy_and_leave_the_process_its_own(edited, workdir):
    assert run(run_dir="new")["eval/error"] == expected(edited)
    own = sys.modules["line_task"]
    assert expkit.run("run/operative_config.gin", run_dir="replay")["eval/error"] == expected(START)
    assert expkit.run(mode="eval", run_dir="run")["eval/error"] == expected(START)
    constants = type(expkit.load("run").task).loss.__globals__["line_constants"]
    assert (constants.WEIGHT, workdir) == (1.0, constants.HOME)
    assert sys.modules["line_task"] is own
    assert run(run_dir="again")["eval/error"] == expected(edited)


@pytest.mark.slow
def test_a_run_that_was_moved_and_made_read_only_reports_exports_and_predicts(edited, workdir, cli, tmp_path_factory):
    moved = Path(shutil.move("run", tmp_path_factory.mktemp("elsewhere")))
    for path in workdir.glob("*.*"):
        path.unlink()
    np.savez("input.npz", x=np.ones([2, 2]))
    for path in (moved, *moved.rglob("*")):
        path.chmod(path.stat().st_mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    # Root may write anywhere, so the refusals come from an audit hook.
    setup = f"""
        import os, sys
        def refuse(event, arguments):
            writes = arguments[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else event in ("os.mkdir", "os.rename")
            if writes and str(arguments[0]).startswith({str(moved)!r}):
                raise PermissionError(13, "Permission denied")
        sys.addaudithook(refuse)
    """
    options = {"setup": setup, "environment": {"TMPDIR": os.fspath(workdir)}}
    assert "completed" in cli(f"--run_dir={moved}", "--mode=report", **options).stdout
    cli(f"--run_dir={moved}", "--mode=predict", "--input=input.npz", "--output=out.csv", **options)
    assert "read-only" in cli(f"--run_dir={moved}", "--mode=export", "--checkpoint=4", **options).stderr
    cli(f"--run_dir={moved}", "--mode=export", "--checkpoint=4", "--output=served", **options)
    assert (workdir / "served/saved_model/saved_model.pb").exists()
    assert "new or empty folder" in cli(f"--run_dir={moved}", "--mode=export", "--output=served", code=2).stderr


def test_every_caller_that_gives_a_read_its_role_exists():
    for name in (*reads._CALLERS, reads._SHIPPED_READERS):
        assert pkgutil.resolve_name(name)
