"""Image data: decoding files, reading folders and tables of them, and corrupted evaluation sets."""

from expkit.data.images.decoder import decode

__all__ = ["decode"]
