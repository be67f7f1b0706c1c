"""The run directory and its records. Nothing here loads TensorFlow."""

from expkit import _moved

_moved.keep_old_names(__name__)
