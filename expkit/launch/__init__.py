"""Starts runs in other processes and on Slurm. Nothing here loads TensorFlow."""
