from fractions import Fraction

import pytest

from expkit.optimizers.budget import Budget


@pytest.mark.parametrize(
    ("examples", "batch_size", "epochs", "steps"),
    [
        (50_000, 512, 100, 9766),  # This and the next are the lengths that google-research/simclr computes.
        (1_281_167, 4096, 100, 31_279),
        (1000, 10, 3, 300),
        (1000, 10, 0.07, 7),  # In floating point, 0.07 * 100 is above 7.
        (5, 128, 1, 1),
        (1000, 10, 0, 0),
    ],
)
def test_a_run_takes_just_enough_steps_to_finish_its_epochs(examples, batch_size, epochs, steps):
    assert Budget.plan(examples, batch_size, None, epochs).total_steps == steps


@pytest.mark.parametrize("steps", [0, 7])
def test_steps_win_over_epochs(steps):
    assert Budget.plan(1000, 10, steps, 3).total_steps == steps


def test_a_cap_shortens_an_epoch_and_never_lengthens_it():
    assert Budget.plan(1000, 10, None, 3, most_steps_per_epoch=4).total_steps == 12
    assert Budget.plan(25, 10, None, 3, most_steps_per_epoch=4).steps_per_epoch == Fraction(5, 2)


def test_epochs_convert_to_whole_steps_without_drift():
    assert Budget.plan(50_000, 512, None, 100).steps(10) == 976
    assert Budget.plan(1000, 10, None, 1).steps(0.29) == 29  # In floating point, 0.29 * 100 is below 29.
