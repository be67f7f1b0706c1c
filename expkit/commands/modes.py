"""The modes that work on one run. Importing this module loads TensorFlow, so the runner imports it late."""

from expkit.commands.launching import launch
from expkit.modes.check import check
from expkit.modes.evaluate import evaluate
from expkit.modes.export import export
from expkit.modes.predict import predict
from expkit.modes.train import train

__all__ = ["check", "evaluate", "export", "launch", "predict", "train"]
