"""What leaves a run: the SavedModel, its other formats, and the model in Python."""
