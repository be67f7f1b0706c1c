"""The shipped gin files, found by name from any working directory."""
