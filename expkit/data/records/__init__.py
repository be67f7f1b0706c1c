"""Data that is streamed from TFRecord files."""

from expkit.data.records.source import READ_BYTES, RecordSource, Shard

__all__ = ["READ_BYTES", "RecordSource", "Shard"]
