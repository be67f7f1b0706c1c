"""Measures what expkit's guarantees cost, by comparing each workload with a baseline that lacks them."""
