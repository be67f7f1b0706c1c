"""Compares an experiment with the nodes and GPUs that its Slurm job would wait for."""

from expkit.config.spec import Spec
from expkit.runtime import topology
from expkit.training.step import require_even_shares


def check(spec: Spec) -> None:
    """Refuses nodes on an untrusted network, and a batch that the GPUs could not share, if the strategy takes all."""
    settings = {name: argument.value for name, argument in spec.root.arguments.items()}
    strategy = spec.settings["Experiment.strategy"]["value"]
    if strategy not in ("@strategy.auto", "@strategy.multi_worker") or "slurm" not in spec.launchers:
        return
    slurm = spec.launchers["slurm"].arguments
    if (nodes := slurm["nodes"].value) > 1 and not settings["trusted_network"]:
        raise topology.untrusted(f"slurm.nodes is {nodes}")
    if (gpus := nodes * slurm["gpus_per_node"].value) and not settings["batch_size_per_replica"]:
        require_even_shares(settings["batch_size"], gpus, settings["accumulation_steps"])
