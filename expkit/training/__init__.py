"""The training loop and its parts. Nothing here knows which method it runs."""
