"""One package per method. Each uses only what a user's own file could use."""
