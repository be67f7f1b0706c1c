"""Holds back what TensorFlow's C++ code prints, which goes straight to the process's standard error."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def held(pass_on: Callable[[str], object]) -> Iterator[None]:
    """Collects all that is written to the standard error within the block, and then calls `pass_on` with it.

    A crash would lose that text, so hold it only for short and only where noise is expected.
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":  # The user has asked for every message.
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            pass_on(captured.read())
