"""Runs a converted model in a process of its own, without TensorFlow, so that a runtime's crash becomes a message.

This file is also that process's program, so it imports nothing from expkit.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Runner = Callable[..., Arrays]


@contextlib.contextmanager
def runner(file: Path) -> Iterator[Runner]:
    """Yields a function from named inputs to named outputs, which raises `RuntimeError` if the runtime fails."""
    with file.with_suffix(".log").open("w+", errors="replace") as errors:
        # -P keeps this folder, which has an onnx.py, off the import path.
        command = [sys.executable, "-P", __file__, str(file)]
        child: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)

        def run(**inputs: np.ndarray) -> Arrays:
            try:
                pickle.dump(inputs, child.stdin)
                child.stdin.flush()
                return pickle.load(child.stdout)
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                code = child.wait()
                errors.seek(0)
                last = errors.read().strip().rpartition("\n")[2]
                raise RuntimeError(f"its runtime crashed with signal {-code}" if code < 0 else last) from None

        try:
            yield run
        finally:
            child.kill()
            child.communicate()


def _onnx(file: str) -> Runner:
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(**inputs: np.ndarray) -> Arrays:
        # ONNX Runtime would turn bytes into the text "b'...'".
        texts = {
            name: np.char.decode(v.astype(bytes)).astype(object) for name, v in inputs.items() if v.dtype == object
        }
        return dict(zip(names, session.run(names, inputs | texts), strict=True))

    return run


def _litert(file: str) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(file).get_signature_runner("serving_default")


def _serve(file: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the runtime prints must stay out of the answers.
    run = (_onnx if file.endswith(".onnx") else _litert)(file)
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(run(**pickle.load(sys.stdin.buffer)), answers)
            answers.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
