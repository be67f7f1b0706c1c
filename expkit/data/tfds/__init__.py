"""Image data sets from TensorFlow Datasets."""
