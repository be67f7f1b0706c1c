"""Says what went wrong first, when a loss is no longer finite."""

from collections.abc import Sequence

import numpy as np

from expkit.training.update_step import Outcome, UpdateStep


def explain(parts: Sequence[UpdateStep], before: Sequence[Outcome], last: Sequence[Outcome], step: int) -> str:
    """Returns a sentence about the step with this number, counted from 1, and the one `before` it.

    Within an update the logs come before the gradients. A log that was already not finite beside a finite loss and
    finite gradients is no cause.
    """
    idle: set[str] = set()
    for outcomes, when in ((before, f"at step {step - 1}"), (last, "at that step")):
        for part, outcome in zip(parts, outcomes, strict=True):
            values = dict(zip(part.names, np.asarray(outcome.logs).tolist(), strict=False))
            wrong = [name for name, value in values.items() if not np.isfinite(value) and name not in idle]
            if wrong and wrong[0] == part.names[0]:
                first = (wrong[1:] or wrong)[0]
                return f"The first value to go wrong was the log {first}, which is {values[first]} {when}."
            sizes = zip(part.descent.weights, np.asarray(outcome.sizes), strict=False)
            if paths := [weight.path for weight, size in sizes if not np.isfinite(size)]:
                # Gradients flow backwards, so the fault lies between the last of these variables and the loss.
                more = f" and of {len(paths) - 1} earlier variable(s)" if paths[1:] else ""
                cause = f"the gradient or update of {paths[-1]}{more}"
                return f"The first value to go wrong was {cause}, {when}, with a finite loss."
            idle.update(wrong)
    return "The losses of the updates are finite, and their sum is not."
