"""The training loop and its parts. Nothing here knows which method it runs."""

from expkit import _moved

_moved.keep_old_names(__name__)
