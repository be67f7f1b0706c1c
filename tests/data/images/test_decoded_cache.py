"""The cache of decoded images on disk."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from expkit.data import image_folder
from expkit.data.images.decoder import Decoder
from expkit.storage import cache
from tests.data.images.layouts import pixels, write

RECORD = 8 * 8 * 3 + 8


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write(tmp_path / "images", [("{n:02d}.png", range(40))])


@pytest.fixture
def decoded(monkeypatch):
    calls, original = [], Decoder.__call__
    monkeypatch.setattr(
        Decoder, "__call__", lambda self, path, data=None: calls.append(path) or original(self, path, data)
    )
    return calls


def read(folder, size=8, **options):
    source = image_folder(folder, "all", size=size, cache_gib=0, **options)
    return np.stack([source.read(index)["image"] for index in range(source.info.examples)])


def packs():
    return sorted(cache.root().glob("decoded/*"))


@pytest.mark.parametrize("size", [8, None])
def test_a_second_run_decodes_nothing_and_gets_the_same_bits(folder, decoded, size):
    plain = read(folder, size, disk_cache_gib=0)
    assert packs() == []
    np.testing.assert_array_equal(read(folder, size), plain)
    np.testing.assert_array_equal(read(folder, size), plain)
    assert len(decoded) == 80


def test_only_a_changed_file_is_decoded_again(folder, decoded):
    read(folder)
    before = (folder / "07.png").stat()
    Image.fromarray(255 - pixels(7)).save(folder / "07.png")
    os.utime(folder / "07.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    renewed = read(folder)
    assert decoded[40:] == [str(folder / "07.png")]
    np.testing.assert_array_equal(renewed, read(folder, disk_cache_gib=0))


def test_a_file_that_changes_during_a_run_is_not_stored_as_its_earlier_self(folder):
    plain, original = read(folder, disk_cache_gib=0), (folder / "07.png").read_bytes()
    source = image_folder(folder, size=8)
    shutil.copy(folder / "08.png", folder / "07.png")
    source.read(7)
    (folder / "07.png").write_bytes(original)
    np.testing.assert_array_equal(read(folder), plain)


def test_torn_and_truncated_records_are_decoded_again(folder, decoded):
    plain = read(folder)
    with packs()[0].open("r+b") as file:
        file.seek(3 * RECORD + 100)
        file.write(bytes(20))
        file.truncate(39 * RECORD + 50)
    np.testing.assert_array_equal(read(folder), plain)
    assert len(decoded) == 42


def test_the_limit_holds_and_the_oldest_idle_cache_goes_first(folder, decoded):
    room = {"disk_cache_gib": 100 * RECORD / 2**30}
    copies = [shutil.copytree(folder, folder.with_name(name)) for name in "ab"]
    in_use = image_folder(folder, "all", size=8, **room)
    in_use.read(0)
    (kept,) = packs()
    for copy in copies:
        read(copy, **room)
    assert kept in packs()
    assert sum(pack.stat().st_size for pack in packs()) == 80 * RECORD
    decoded.clear()
    for _ in range(2):
        read(folder, 16, **room)
    assert sum(pack.stat().st_size for pack in packs()) <= 100 * RECORD
    assert len(decoded) == 80 - 60 * RECORD // (16 * 16 * 3 + 8)


def test_a_cache_that_cannot_be_written_only_costs_time(folder, tmp_path):
    plain = read(folder, disk_cache_gib=0)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    (tmp_path / "cache").write_text("not a folder")
    np.testing.assert_array_equal(read(folder), plain)


WRITER = """
import os, sys
from pathlib import Path
from expkit.data import image_folder
source = image_folder(Path({folder!r}), "all", size=200, cache_gib=0)
print("ready", file=sys.stderr, flush=True)
source.read(0)
source._store._disk.read = lambda indices, into, rows: rows  # So that it writes every record again and again.
while True:
    for index in range(40):
        source.read(index)
"""


@pytest.mark.slow
def test_writers_that_are_killed_at_any_moment_do_no_harm(folder, start):
    plain = read(folder, 200, disk_cache_gib=0)
    options = {"setup": WRITER.format(folder=str(folder)), "environment": {"XDG_CACHE_HOME": str(cache.root().parent)}}
    writers = [start(**options).until("ready") for _ in range(2)]
    for writer in writers:
        np.testing.assert_array_equal(read(folder, 200), plain)
        writer.kill()
    np.testing.assert_array_equal(read(folder, 200), plain)
    assert len(packs()) == 1
