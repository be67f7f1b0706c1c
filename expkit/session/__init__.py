"""Builds the parts that a checked config names: devices, data sets, the model, and their provenance."""
