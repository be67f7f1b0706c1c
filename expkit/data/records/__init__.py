"""Data that is streamed from TFRecord files."""
