"""Copies a run to an experiment tracker, from its directory and in a process of its own."""
