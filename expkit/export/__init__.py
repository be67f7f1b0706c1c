"""What leaves a run: the SavedModel, the model in Python, predictions and CSV files."""
