"""Compares an experiment with the GPUs that its Slurm job would wait for."""

from expkit.config.spec import Spec
from expkit.training.step import require_even_shares


def check(spec: Spec) -> None:
    """Refuses a batch that those GPUs could not share, if the strategy is one that takes them all."""
    settings = {name: argument.value for name, argument in spec.root.arguments.items()}
    strategy = spec.settings["Experiment.strategy"]["value"]
    if settings["batch_size_per_replica"] or strategy not in ("@strategy.auto", "@strategy.multi_worker"):
        return
    for slurm in (launcher.arguments for launcher in spec.launchers if launcher.component.selector == "slurm"):
        if gpus := slurm["nodes"].value * slurm["gpus_per_node"].value:
            require_even_shares(settings["batch_size"], gpus, settings["accumulation_steps"])
