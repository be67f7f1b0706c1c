"""One file that holds a run or a study, so that someone else can verify it. Nothing here loads TensorFlow."""
