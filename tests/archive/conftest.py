from tests.jobs.conftest import here, world

__all__ = ["here", "world"]
