"""The folder that a command job gets on its PYTHONPATH."""
