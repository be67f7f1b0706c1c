"""The command line and `expkit.run`: flags, the request, and what is printed."""
