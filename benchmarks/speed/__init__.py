"""What expkit's guarantees cost: each piece of work beside a baseline that gives none."""
