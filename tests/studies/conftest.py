import pytest

import expkit
from tests.studies.fakes import world

__all__ = ["world"]


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.slow)])
def run(request, world):
    """Runs a gin file to its end, in runs/it, and raises what the last job of a queue has raised."""

    def run(file, *bindings, **options):
        queue = ["slurm.gin"] if request.param == "slurm" else []
        expkit.run([file, *queue], bindings, run_dir="runs/it", **options)
        if error := world.drain():
            raise error

    return run
