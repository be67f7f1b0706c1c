"""Scores, decisions and intervals from each example's prediction, in NumPy alone."""
