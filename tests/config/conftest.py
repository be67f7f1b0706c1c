import sys

import gin
import pytest

from expkit import registry


@pytest.fixture(autouse=True)
def _isolated(workdir):
    """Runs each test in an empty directory, without the components that the files of earlier tests registered."""
    _forget(workdir.parent)
    yield
    _forget(workdir)


def _forget(folder):
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    own = [name for name, file in files.items() if isinstance(file, str) and file.startswith(str(folder))]
    registry.forget(own)
    for selector, configurable in list(gin.config._REGISTRY.items()):
        if configurable.module in own:
            gin.config._REGISTRY.pop(selector)
    for name in own:
        del sys.modules[name]
