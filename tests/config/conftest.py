import sys

import gin
import pytest

from expkit import registry


@pytest.fixture(autouse=True)
def _isolated(workdir):
    """Runs each test in an empty directory, and forgets the components that its files register."""
    before = set(sys.modules)
    yield
    new = set(sys.modules) - before
    own = [name for name in new if str(getattr(sys.modules[name], "__file__", "")).startswith(str(workdir))]
    registry.forget(own)
    for selector, configurable in list(gin.config._REGISTRY.items()):
        if configurable.module in own:
            gin.config._REGISTRY.pop(selector)
    for name in own:
        del sys.modules[name]
