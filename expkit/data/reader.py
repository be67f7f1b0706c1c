"""Which rules read image folders. A run keeps those that it began with, and so its splits, labels and pixels.

1. Version 0.1.2: split and class folders or one table, and 8-bit pixels from Pillow.
2. More layouts, several labels, regression, deep images and a faster decoder.
"""

import sys

from expkit.runs.record import READER, Record
from expkit.runtime import process_state

version = READER


def follow(record: Record) -> None:
    """Has data read as it was for that run, until the command ends. Call it before any data is opened."""
    process_state.set_attribute(sys.modules[__name__], "version", record.reader)
