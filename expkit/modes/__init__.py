"""What each `--mode` does with one run. All modules but `job` load TensorFlow."""
