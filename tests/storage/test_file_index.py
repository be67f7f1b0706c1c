import hashlib
import os
from pathlib import Path

import numpy as np
import pytest

from expkit.errors import UsageError
from expkit.storage import file_index

NAMES = [f"{number % 3}/{number % 50}.txt" for number in range(100)]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_index, "_SETTLED_NS", -(10**9))
    for number, name in enumerate(NAMES):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(str(number))
    return tmp_path / "data"


def numbers(root, names, key="number"):
    """Returns the number in each file, and how many files were read for that. 13 stands for a passing fault."""
    read = []

    def examine(file):
        read.append(number := int(Path(file).read_text()))
        return None if number == 13 else number

    return file_index.facts(root, names, np.dtype("i4"), examine, "", key).tolist(), len(read)


def test_only_new_and_changed_files_are_examined(root):
    assert numbers(root, NAMES[20:60]) == (list(range(20, 60)), 40)
    assert numbers(root, NAMES[50:]) == (list(range(50, 100)), 40)
    before = (root / NAMES[20]).stat()
    (root / "new").write_text("77")
    os.utime((root / "new").replace(root / NAMES[20]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert numbers(root, NAMES[20:][::-1]) == ([*range(99, 20, -1), 77], 1)
    assert numbers(root, NAMES[20:], key="other")[1] == 80


def test_neither_a_fault_nor_a_file_that_may_still_change_is_remembered(root, monkeypatch):
    assert [numbers(root, NAMES[12:15]) for _ in range(2)] == [([12, 0, 14], 3), ([12, 0, 14], 1)]
    monkeypatch.setattr(file_index, "_SETTLED_NS", 10**12)
    assert [numbers(root, NAMES[:2]) for _ in range(2)] == [([0, 1], 2)] * 2
    assert file_index.joint_stamp([root / NAMES[0]]) is None


def test_the_oldest_rows_make_room(root, monkeypatch):
    monkeypatch.setattr(file_index, "_MOST_ROWS", 10)
    for name in NAMES[20:40]:
        numbers(root, [name])
    assert (numbers(root, NAMES[30:40])[1], numbers(root, NAMES[20:30])[1]) == (0, 10)


def test_hashes_have_the_values_that_stored_runs_hold(root):
    for _ in range(2):
        assert file_index.checksum(root, NAMES) == "1c622377c89c70cc"
        assert file_index.file_hash(root / NAMES[7]) == hashlib.sha256(b"7").hexdigest()[:16]
    with pytest.raises(UsageError, match="absent cannot be read: No such file"):
        file_index.checksum(root, [*NAMES, "absent"])
