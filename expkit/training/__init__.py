"""Training, evaluation and export of one run. Nothing here knows which method it runs."""
