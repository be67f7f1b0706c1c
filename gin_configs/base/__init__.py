"""Parts that shipped configs include."""
