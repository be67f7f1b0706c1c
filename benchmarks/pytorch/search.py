"""The search of benchmarks/search.py with Optuna's TPE and Hyperband pruner around Lightning.

    python benchmarks/pytorch/search.py ARRAYS STEPS SEED TARGET

It ends once a complete trial has the target's validation accuracy, or after 100 trials.
"""

import sys

import lightning
import numpy as np
import optuna
import torch
from torch import nn
from torch.nn import functional

_MOST_TRIALS = 100


class Classifier(lightning.LightningModule):
    def __init__(self, trial: optuna.Trial, steps: int) -> None:
        super().__init__()
        self._trial, self._steps = trial, steps
        self._rate = trial.suggest_float("rate", 1e-4, 1e-1, log=True)
        self._decay = trial.suggest_float("decay", 1e-4, 1.0, log=True)
        dropout, width = trial.suggest_float("dropout", 0, 0.7), trial.suggest_categorical("width", [32, 64, 128, 256])
        layers = nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)
        self.network = nn.Sequential(*layers)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return functional.cross_entropy(self.network(batch[0] / 255), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.network(batch[0] / 255).argmax(1) == batch[1]).float().mean())

    def on_validation_end(self) -> None:
        self._trial.report(self.trainer.callback_metrics["accuracy"].item(), self.global_step)
        if self.global_step < self._steps and self._trial.should_prune():
            raise optuna.TrialPruned

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), self._rate, weight_decay=self._decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self._steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main(arrays: str, steps: int, seed: int, target: float) -> None:
    with np.load(arrays) as stored:
        images, labels = torch.from_numpy(stored["x_train"]), torch.from_numpy(stored["y_train"].astype(np.int64))
    train, validation = (
        torch.utils.data.TensorDataset(images[rows], labels[rows]) for rows in (slice(50_000), slice(50_000, None))
    )

    def objective(trial: optuna.Trial) -> float:
        lightning.seed_everything(0)
        trainer = lightning.Trainer(
            max_steps=steps,
            check_val_every_n_epoch=None,
            val_check_interval=steps // 9,
            num_sanity_val_steps=0,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = torch.utils.data.DataLoader(train, 128, shuffle=True, drop_last=True)
        trainer.fit(Classifier(trial, steps), loader, torch.utils.data.DataLoader(validation, 1000))
        if (accuracy := trainer.callback_metrics["accuracy"].item()) >= target:
            trial.study.stop()
        return accuracy

    pruner = optuna.pruners.HyperbandPruner(min_resource=steps // 9, max_resource=steps, reduction_factor=3)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
    study = optuna.create_study(study_name="search", direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=_MOST_TRIALS)
    print(f"Optuna with Lightning has {study.best_value:.4f} after {len(study.trials)} trials.")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
