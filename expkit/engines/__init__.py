"""Runs jobs in other processes: on this machine, or on Slurm. Nothing here loads TensorFlow."""
