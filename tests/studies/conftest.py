from tests.studies.fakes import world

__all__ = ["world"]
