import pytest
import tensorflow as tf

import expkit
from expkit.runtime import device_memory
from tests.runs_on_disk import TOY, load
from tests.toy import Toy


def too_large(batch):
    """Asks for more than an address space holds."""
    return tf.reduce_sum(tf.fill([2**30, 2**20 + tf.reduce_max(batch["label"])], 1.0), axis=1)[0]


@expkit.register("task", "greedy")
class Greedy(Toy):
    def __init__(self, in_training: bool):
        super().__init__()
        self.in_training = in_training

    def loss(self, model, batch, step):
        return super().loss(model, batch, step)[0] + (too_large(batch) if self.in_training else 0), {}

    def evaluate(self, model, batch, rng):
        return {"loss": batch["point"][:, 0] + too_large(batch)}


@pytest.mark.slow
def test_running_out_of_memory_names_the_batch_and_the_remedies(workdir):
    greedy = ["Experiment.task = @task.greedy", "Experiment.accumulation_steps = 2"]
    with pytest.raises(expkit.RunError, match=r"batch of 16, .* holds 8 .*accumulation_steps.*Mixed precision"):
        expkit.run(TOY, [*greedy, "task.greedy.in_training = True"], "train", "run")
    (attempt,) = load("run/run.json")["attempts"]
    assert "OOM when allocating" in attempt["message"]
    assert 2**27 < attempt["peak_memory"]["host"] < 2**35
    with pytest.raises(expkit.RunError, match=r"evaluating batches of 103\. Lower Experiment.eval_batch_size"):
        expkit.run(TOY, [*greedy, "task.greedy.in_training = False"], run_dir="other")


def test_the_peak_of_each_gpu_is_read(monkeypatch):
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda name: {"peak": 10 + int(name[4:])})
    peaks = device_memory.peaks(["/job:worker/task:3/device:GPU:0", "/job:worker/task:3/device:GPU:1"])
    assert (peaks["GPU:0"], peaks["GPU:1"]) == (10, 11)
