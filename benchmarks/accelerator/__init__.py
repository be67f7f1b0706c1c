"""Times and trains SimCLR's lowered steps on a host that has JAX and PyTorch but no TensorFlow."""
