"""Random histories of a tiny run, checked against NumPy after every command."""
