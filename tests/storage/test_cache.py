"""The cache's budget, its eviction, and its use by several processes."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from expkit.storage import cache

BUDGET = 10_000


@pytest.fixture(autouse=True)
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("EXPKIT_CACHE_GIB", str(BUDGET / 2**30))
    monkeypatch.setattr(cache, "_reported", set())


def taken():
    return sum(file.stat().st_size for file in cache.root().glob("*/**/*") if file.is_file())


def time_passes():
    for entry in cache.root().glob("*/*"):
        os.utime(entry, (entry.stat().st_mtime - 60,) * 2)


def write(key, size=3000):
    cache.write("notes", key, bytes(size))
    time_passes()


def kept(keys):
    return "".join(key for key in keys if cache.read("notes", key))


def filled(key, size):
    entry = cache.Folder("parts", key)
    with entry.staged("part") as draft:
        draft.write_bytes(bytes(size))
    return entry


def test_the_least_recently_used_entry_goes_first_whatever_its_kind():
    write("a")
    folder = filled("b", 3000).path
    time_passes()
    write("c")
    assert kept("a") and folder.exists()
    write("d")
    assert not folder.exists()
    write("e")
    assert kept("acde") == "ade" and taken() <= BUDGET


def test_the_budget_holds_without_measuring_the_cache_at_every_write(monkeypatch):
    measured, entries = [], cache._entries
    monkeypatch.setattr(cache, "_entries", lambda: measured.append(1) or entries())
    write("large", 7000)
    for key in range(80):
        cache.write("notes", key, bytes(50))
        assert taken() <= 1.01 * BUDGET
    assert not kept(["large"]) and len(measured) < 20


def test_a_lower_budget_and_a_fuller_disk_take_effect(monkeypatch):
    for key in "abc":
        write(key)
    monkeypatch.setenv("EXPKIT_CACHE_GIB", str(7000 / 2**30))
    write("d", 1)
    assert kept("abcd") == "bcd"
    monkeypatch.delenv("EXPKIT_CACHE_GIB")
    usage = shutil.disk_usage(cache.root())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    assert cache.SparseFile("pixels", "a", 10**6, 10**6).size < 60_000


def test_what_earlier_versions_left_is_evicted_and_foreign_files_are_not(tmp_path):
    name = "0123456789abcdef"
    old = [f"checksums/{name * 2}.json", f"image-facts/{name * 2}.npy", f"decoded/{name * 2}.bin"]
    old += [f"scans/{name * 2}/image", f"tfds/{name}/toy/1.0.0/shard", f"scans/.{name * 2}.0123abcd.draft/image"]
    foreign = ["scans/my thesis.tex", "notes.txt", f"../../elsewhere/{name}"]
    for path in (*old, *foreign):
        (cache.root() / path).parent.mkdir(parents=True, exist_ok=True)
        (cache.root() / path).write_bytes(bytes(3000))
    (cache.root() / "scans" / name).symlink_to(tmp_path / "elsewhere")
    time_passes()
    write("a", 9000)
    assert [path for path in (*old, *foreign) if (cache.root() / path).exists()] == foreign


def test_an_entry_in_use_outgrows_the_budget_with_a_warning_and_spares_small_ones(caplog):
    write("small", 100)
    write("large")
    entry = filled("a", 2 * BUDGET)
    assert (entry.path / "part").exists() and kept(["small", "large"]) == "small"
    assert "raise EXPKIT_CACHE_GIB" in caplog.text
    del entry
    write("b")
    assert taken() <= BUDGET


def test_a_sparse_file_gets_the_room_that_entries_in_use_leave(monkeypatch):
    write("idle")
    held = filled("a", 4000)
    first = cache.SparseFile("pixels", "a", 10**6, limit=2500)
    assert first.size == 2500 and kept(["idle"])
    assert cache.SparseFile("pixels", "b", 10**6, limit=10**6).size == BUDGET - 4000 - 2500
    assert taken() == BUDGET and held.path.exists()
    monkeypatch.delenv("EXPKIT_CACHE_GIB")
    monkeypatch.setattr(cache, "_DEFAULT_GIB", 0)
    assert cache.SparseFile("pixels", "c", 10**5, limit=10**6).size == 10**5


def test_a_damaged_entry_is_a_miss():
    cache.write("notes", "a", b"23 records")
    (file,) = cache.root().glob("notes/*")
    assert cache.read("notes", "a") == b"23 records"
    for damaged in (file.read_bytes().replace(b"23 r", b"24 r"), file.read_bytes()[:-1], b""):
        file.write_bytes(damaged)
        assert cache.read("notes", "a") is None


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_cache_is_still_read(monkeypatch, code):
    write("a")
    filled("b", 10)
    monkeypatch.setattr(Path, "write_bytes", failing(code))
    monkeypatch.setattr(os, "open", failing(code))
    monkeypatch.setattr(os, "utime", failing(code))
    cache.write("notes", "c", b"new")
    assert kept("ac") == "a" and (cache.Folder("parts", "b").path / "part").read_bytes() == bytes(10)


def test_without_locks_or_a_home_nothing_fails(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    entry = filled("a", 2 * BUDGET)
    write("b")
    with entry.claim("part") as is_ours:
        assert is_ours and (entry.path / "part").exists() and kept("b")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    cache.write("notes", "c", b"new")
    assert not kept("c") and not cache.Folder("parts", "a").path.exists()


def test_a_cache_that_is_deleted_while_in_use_is_filled_again():
    entry = filled("a", 10)
    shutil.rmtree(cache.root())
    with entry.claim("part"), entry.staged("part") as draft:
        draft.write_text("again")
    assert (entry.path / "part").read_text() == "again"


@pytest.mark.parametrize("text", ["50G", "-1", "nan"])
def test_a_budget_that_is_no_number_is_pointed_out_and_deletes_nothing(monkeypatch, caplog, text):
    monkeypatch.setenv("EXPKIT_CACHE_GIB", text)
    monkeypatch.setattr(cache, "_DEFAULT_GIB", 0)
    write("a")
    assert kept("a") and f"EXPKIT_CACHE_GIB is '{text}'" in caplog.text


# Takes turns with the other processes on a few entries that cannot all stay, and then holds one until it is killed.
WORKER = """
import random, sys
from expkit.storage import cache

for _ in range(60):
    key = random.randrange(8)
    entry, content = cache.Folder("parts", key), bytes([key]) * 3000
    with entry.claim("part"):
        if not (entry.path / "part").exists():
            with entry.staged("part") as draft:
                draft.write_bytes(content)
    cache.write("notes", key, content)
    assert cache.read("notes", key) in (None, content)
    assert (entry.path / "part").read_bytes() == content
print(entry.path, flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_processes_never_evict_what_another_uses_until_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER], **pipes) for _ in range(3)]
    try:
        held = [Path(worker.stdout.readline().strip(), "part") for worker in workers]
        write("a", 9000)
        assert all(file.exists() for file in held)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    time_passes()
    write("b", 9000)
    assert kept("b") and not any(file.exists() for file in held)
