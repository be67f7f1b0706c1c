"""The stages of fashion_mnist_one_percent.gin."""
