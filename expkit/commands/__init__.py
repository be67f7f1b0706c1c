"""The command line and `expkit.run`: flags, the request, and a module for each mode."""
