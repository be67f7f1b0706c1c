"""The interface between a piece of work and whatever plans or runs it. Nothing here loads TensorFlow."""
