"""Image files: decoding, folders and tables of them, and their corruptions."""

from expkit.data.images.decoding import SUFFIXES, Size, UnreadableImage, decode, encode_png

__all__ = ["SUFFIXES", "Size", "UnreadableImage", "decode", "encode_png"]
