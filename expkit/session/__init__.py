"""Builds the parts that a checked config names, and checks them before the first step."""
