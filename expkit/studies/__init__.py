"""Plans sweeps, searches and studies, and schedules their jobs. Nothing here loads TensorFlow."""
