"""Recognises activities from the accelerometer of a wrist."""
