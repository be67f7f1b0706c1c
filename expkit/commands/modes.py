"""The modes that work on one run. Importing this module loads TensorFlow, so the runner imports it late."""

from expkit.commands.check import check
from expkit.commands.evaluate import evaluate
from expkit.commands.export import export
from expkit.commands.predict import predict
from expkit.commands.train import launch, train

__all__ = ["check", "evaluate", "export", "launch", "predict", "train"]
