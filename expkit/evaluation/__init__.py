"""Scores a model: the evaluator, the watcher of a run's checkpoints, and metrics."""
