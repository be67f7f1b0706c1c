"""Figures for one output of a model. Importing this package registers them as `metric.<name>`."""

from expkit.scores.score import Score, Scored

__all__ = ["Score", "Scored"]
