"""Times the step of simclr_cifar10.gin on a host that has JAX and PyTorch but no TensorFlow."""
