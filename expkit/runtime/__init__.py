"""The process and the hardware: loading TensorFlow, devices, strategies, precision, signals and the console."""
