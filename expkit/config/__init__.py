"""Reads gin files and checks that every setting takes effect. Nothing here loads TensorFlow."""
