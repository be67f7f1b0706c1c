"""Imported by a fork server, so that its children start with TensorFlow loaded."""

from expkit.runtime import startup

startup.import_components()
