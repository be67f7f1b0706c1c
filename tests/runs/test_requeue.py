"""`--restart` and `--checkpoint` in a Slurm job that starts several times."""

import pytest

from expkit.runs import requeue
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options


@pytest.mark.parametrize("options", [Options(restart=True), Options(checkpoint="5")])
@pytest.mark.parametrize(
    ("earlier", "now", "applies"),
    [
        ((7, 0), (7, 1), False),
        ((7, 1), (7, 3), False),
        ((7, 0), (7, 0), True),  # A second command in one allocation.
        ((7, 1), (7, 1), True),
        ((6, 0), (7, 1), True),  # It was requeued before it got so far.
        ((7, 2), (7, 0), True),  # Slurm has given the number to a new job.
    ],
)
def test_a_flag_applies_once_to_a_job(tmp_path, monkeypatch, options, earlier, now, applies):
    def start(job, count):
        monkeypatch.setenv("SLURM_JOB_ID", str(job))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(count))

    run = RunDirectory(tmp_path)
    start(*earlier)
    requeue.note_applied(options, run)
    start(*now)
    assert requeue.remaining(options, run) == (options if applies else Options())
    for other in (Options(checkpoint="6"), Options("eval", checkpoint="5")):
        assert requeue.remaining(other, run) == other
