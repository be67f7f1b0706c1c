"""Segmentation of whole scans: `task.segment`."""
