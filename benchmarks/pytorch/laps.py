"""Trains for ever, and after each lap prints a line and waits for one.

python -m benchmarks.pytorch.laps mlp|float32|mixed_bfloat16 ARRAYS BATCH_SIZE STEPS_PER_LAP
"""

import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.nn import functional

from benchmarks.accelerator import peer
from benchmarks.accelerator.workloads import WORKLOADS


def _end_lap(*_: object) -> None:
    print("\nlap", flush=True)
    input()


class _Mlp(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        logits = self.network(batch[0] / 255)
        loss = functional.cross_entropy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": (logits.argmax(1) == batch[1]).float().mean()})
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main(work: str, arrays: str, batch_size: int, steps: int) -> None:
    with np.load(arrays) as stored:
        images, labels = stored["x_train"], stored["y_train"].astype(np.int64)
    if work == "mlp":  # An epoch is a lap.
        examples = torch.utils.data.TensorDataset(torch.from_numpy(images), torch.from_numpy(labels))
        callbacks = [ModelCheckpoint(every_n_train_steps=steps // 2), LambdaCallback(on_train_epoch_end=_end_lap)]
        trainer = lightning.Trainer(
            max_epochs=-1, log_every_n_steps=100, callbacks=callbacks, default_root_dir=Path(arrays).parent
        )
        trainer.fit(_Mlp(), torch.utils.data.DataLoader(examples, batch_size, shuffle=True))
        return
    workload = WORKLOADS["cifar10"]
    losses = peer.steps(workload, peer.loaded(workload, images, labels, batch_size), work, compiles=False)
    for number, _ in enumerate(losses, start=1):
        if number % steps == 0:
            _end_lap()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
