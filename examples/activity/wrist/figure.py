"""The paper's own figure."""

from pathlib import Path

import expkit


@expkit.register("job")
def plot(output: Path, /, full: list[Path], ablations: list[Path]) -> None:
    """Draws the test accuracy of each seed of each variant."""
    from matplotlib.figure import Figure

    runs = expkit.results([*full, *ablations]).runs
    variants = runs["sweep.case"].fillna("full model")
    figure = Figure(figsize=(4, 2), layout="constrained")
    axes = figure.subplots()
    axes.plot(100 * runs["test/accuracy"], variants, "o", alpha=0.6)
    axes.set(xlabel="Accuracy on held-out subjects (%)", ymargin=0.3)
    figure.savefig(output / "accuracy.png", dpi=200)
