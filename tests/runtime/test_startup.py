import os
import re
import subprocess
import sys
import textwrap

import pytest

from expkit.runtime import internals, startup

needs_onednn = pytest.mark.skipif(not internals.uses_onednn(), reason="oneDNN is off.")


def output_of(code, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "KERAS_"))}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(command, env=clean | environment, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
@needs_onednn
def test_a_script_gets_onednn_and_none_of_its_reference_code():
    code = """
        import os
        from expkit.data import ArraySource
        import keras
        assert keras.backend.backend() == "tensorflow" and os.environ["KERAS_BACKEND"] == "jax"
        assert "TF_ENABLE_ONEDNN_OPTS" not in os.environ
        from tests.runtime import test_conv_gradients as cases
        # oneDNN has no fast input gradient for the one left out, which Keras never asks for.
        for name in set(cases.CASES) - {"dilated_and_strided"}:
            cases.test_the_output_and_both_gradients_match_numpy(name, "static")
        cases.test_the_output_and_both_gradients_match_numpy("small_map", "open")
        for name in ("strided_volume", "single_image"):
            cases.test_so_do_those_of_a_transposed_convolution(name, "static")
    """
    output = output_of(code, KERAS_BACKEND="jax", ONEDNN_VERBOSE="1", ONEDNN_MAX_CPU_ISA="AVX2")
    kernels = re.findall(r"exec,cpu,convolution,(.*)", output)
    assert len(kernels) > 40
    assert [kernel for kernel in kernels if kernel.startswith("ref")] == []


@needs_onednn
@pytest.mark.parametrize(
    ("first", "given", "seen"),
    [
        ("expkit.task", {}, "1 tensorflow"),
        ("keras", {}, "1 jax"),
        ("tensorflow", {"TF_ENABLE_ONEDNN_OPTS": "0"}, "0 jax"),
    ],
)
def test_the_defaults_hold_only_during_the_import(tmp_path, first, given, seen):
    for library in ("tensorflow", "keras"):  # Stand-ins, which end the import once they have seen the environment.
        (tmp_path / f"{library}.py").write_text(
            "import os\nprint(os.getenv('TF_ENABLE_ONEDNN_OPTS'), os.getenv('KERAS_BACKEND'))\nraise SystemExit"
        )
    code = f"""
        import os, sys
        sys.path.insert(0, {str(tmp_path)!r})
        before = dict(os.environ)
        import expkit
        try:
            import {first}
        finally:
            assert os.environ == before
    """
    assert output_of(code, KERAS_BACKEND="jax", **given).strip() == seen


@pytest.mark.parametrize(("wanted", "is_on", "warnings"), [("1", False, 1), ("0", False, 0), ("1", True, 0)])
def test_an_earlier_import_of_tensorflow_is_named_once_if_it_costs(monkeypatch, tmp_path, wanted, is_on, warnings):
    said = []
    monkeypatch.setattr(startup, "_came_after_tensorflow", True)
    monkeypatch.setattr(startup.log, "warning", said.append)
    monkeypatch.setattr(startup.gpus, "DRIVER", tmp_path / "absent")
    monkeypatch.setattr(internals, "uses_onednn", lambda: is_on)
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", wanted)
    startup._warn_if_onednn_is_off.cache_clear()
    for _ in range(2):
        startup.import_components()
    assert ["Put `import expkit` before TensorFlow" in message for message in said] == [True] * warnings
