"""Imported before trials are forked, so that each starts with TensorFlow and the slow imports of a run loaded."""

import importlib

from expkit.runtime import startup

startup.import_components()
for name in ("train", "evaluate", "export"):
    importlib.import_module(f"expkit.modes.{name}")
for name in ("matplotlib.figure", "matplotlib.backends.backend_agg", "matplotlib.style"):
    importlib.import_module(name)
