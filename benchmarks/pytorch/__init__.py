"""The baselines in PyTorch, Lightning and Hydra. They run in an environment of their own, without TensorFlow."""
