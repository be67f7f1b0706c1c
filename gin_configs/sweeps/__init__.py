"""Example sweeps."""
