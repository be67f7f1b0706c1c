"""The child processes of sweeps and local workers."""

import pytest

from tests.config.configs import write
from tests.runs_on_disk import toy


@pytest.mark.slow
def test_a_trial_runs_its_own_exit_hooks_and_not_those_of_the_sweep(cli, workdir):
    code = """
        import atexit

        import expkit

        def note(text):
            with open("hooks.txt", "a") as file:
                print(text, file=file)

        atexit.register(note, "imported")

        @expkit.register("action", "hooked", operating=True)
        class Hooked(expkit.Action):
            def __call__(self, results, control):
                if control.step == 2:
                    atexit.register(note, control.run.path.name)
    """
    write("hooks.py", code)
    write("hooks.gin", "import hooks\nExperiment.actions = [@action.hooked]")
    cli(*toy("sweep.seeds=2", "Experiment.train_steps=2"), "--gin_file=hooks.gin")
    notes = (workdir / "hooks.txt").read_text().split()
    assert notes.count("seed=0") == notes.count("seed=1") == 1
    assert notes.count("imported") <= 1  # The command is a fork here too, and may skip its hooks.
