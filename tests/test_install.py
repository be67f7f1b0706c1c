"""The wheel is complete, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.shrunk import SHRUNK

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
HOMES = {"expkit": "expkit", "experiments": "expkit/experiments", "gin_configs": "expkit/gin_configs"}


def call(*command, cwd, **environment):
    environment = {**os.environ, "PYTHONPATH": "", **environment}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def files():
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [name for name in listed.split("\0") if name and os.path.lexists(ROOT / name)]


@pytest.fixture(scope="module")
def wheel(files, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    for name in files:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    # Without --wheel this goes by way of the source distribution, and so checks that too.
    call(sys.executable, "-m", "build", "--no-isolation", cwd=copy)
    (built,) = copy.glob("dist/*.whl")
    return built


def test_the_wheel_has_every_source_and_config_under_one_name(files, wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    parts = [name.partition("/") for name in files if not (ROOT / name).is_symlink()]
    assert packed == {f"{HOMES[top]}/{rest}" for top, _, rest in parts if top in HOMES}


def test_the_installed_script_runs_a_shipped_config_anywhere(wheel, workdir):
    target = workdir / "installed"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", target, wheel, cwd=workdir)
    # A user's own folders of these names must not get in the way.
    for name in ("experiments", "gin_configs"):
        (workdir / name).mkdir()
        (workdir / name / "__init__.py").write_text("raise SystemExit(9)")
    (workdir / "where.py").write_text("import expkit.experiments\nprint(expkit.experiments.__file__)")
    flags = ["--gin_file=simclr.gin", "--gin_bindings=import where", *SHRUNK["simclr.gin"].flags(workdir)]
    printed = call(target / "bin/expkit", *flags, cwd=workdir, PYTHONPATH=str(target))
    assert str(target / "expkit/experiments") in printed
    assert "eval/label_top_1_accuracy" in printed
