"""Image data: decoding files, reading folders and tables of them, and corrupted evaluation sets."""

from expkit.data.images.decoding import SUFFIXES, Size, UnreadableImage, decode, encode_png

__all__ = ["SUFFIXES", "Size", "UnreadableImage", "decode", "encode_png"]
