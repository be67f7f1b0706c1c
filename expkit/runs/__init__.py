"""The run directory and its records. Nothing here loads TensorFlow."""
