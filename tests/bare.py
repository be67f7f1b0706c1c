"""Spares a test that is marked `bare` the by-products of a run, which take a quarter of a short one's time.

The mark's arguments name those that the test does look at, as in `bare("export")`. A test's own mark replaces its
file's. Runs that tests share are always whole.
"""

import os
from unittest import mock

from expkit.experiments.classification.report import ClassReport
from expkit.modes import gpu_check
from expkit.report.paper import figures
from expkit.training.reporter import Reporter
from expkit.training.trainer import Trainer

PRODUCTS = ("export", "description", "forecast", "pictures")
SPARED = "EXPKIT_TEST_SPARED"  # A variable, so that it reaches the commands and the trials that a test starts.


def install():
    os.environ[SPARED] = ""
    Trainer.exports = property(_optional("export", Trainer.exports.fget, False))
    Reporter._describe_model = _optional("description", Reporter._describe_model, None)
    gpu_check.report = _optional("forecast", gpu_check.report, None)
    figures.draw = _optional("pictures", figures.draw, {})
    ClassReport.pictures = _optional("pictures", ClassReport.pictures, {})


def whole():
    """Returns a context in which nothing is spared, for making a run that later tests get too."""
    return mock.patch.dict(os.environ, {SPARED: ""})


def _optional(product, make, nothing):
    return lambda *arguments: nothing if product in os.environ[SPARED].split() else make(*arguments)
