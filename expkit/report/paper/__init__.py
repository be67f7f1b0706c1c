"""What goes into a paper: a table of settings, comparisons between them, and figures."""
