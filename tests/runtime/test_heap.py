import ctypes
import re
from pathlib import Path

from expkit.runtime import machine

MIB = 2**20


def resident():
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_memory_that_is_freed_between_blocks_in_use_goes_back_to_the_system(monkeypatch):
    monkeypatch.setattr(machine, "_TRIM_SECONDS", 0)
    machine.trim_heap()
    # Each is too small for a mapping of its own, and those that stay keep the heap from shrinking at its end.
    blocks = [ctypes.create_string_buffer(b"x" * (MIB // 16)) for _ in range(1024)]
    blocks = blocks[15::16]
    before = resident()
    machine.trim_heap()
    assert before - resident() > 40 * MIB
    assert all(block.value == b"x" * (MIB // 16) for block in blocks)
