"""classify.gin as a Hydra application around Lightning: it trains, validates, writes a checkpoint and tests."""

import hydra
import lightning
import numpy as np
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torchvision import transforms


class Digits(torch.utils.data.Dataset):
    def __init__(self, rows: slice, transform: transforms.Compose) -> None:
        digits = load_digits()
        self.images, self.labels = np.rint(digits.images[rows] * 255 / 16).astype(np.uint8), digits.target[rows]
        self.transform = transform

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]

    def __len__(self) -> int:
        return len(self.labels)


class Classifier(lightning.LightningModule):
    def __init__(self, learning_rate: float, weight_decay: float, steps: int, last_width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        layers: list[nn.Module] = []
        for before, width, stride in [(1, 32, 1), (32, 64, 2), (64, last_width, 2)]:
            layers += [nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(last_width, 10))

    def scored(self, batch: list[torch.Tensor], name: str) -> torch.Tensor:
        images, labels = batch
        logits = self.network(images)
        loss = functional.cross_entropy(logits, labels, label_smoothing=0.1)
        self.log_dict({f"{name}/loss": loss, f"{name}/accuracy": (logits.argmax(1) == labels).float().mean()})
        return loss

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.scored(batch, "train")

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.scored(batch, "eval")

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.scored(batch, "test")

    def configure_optimizers(self) -> dict:
        chosen = self.hparams
        optimizer = torch.optim.AdamW(self.parameters(), chosen.learning_rate, weight_decay=chosen.weight_decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, chosen.steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


@hydra.main(version_base=None, config_path=".", config_name="classify")
def main(config: DictConfig) -> None:
    lightning.seed_everything(config.seed)
    crop = transforms.RandomResizedCrop(8, (0.7, 1.0), interpolation=transforms.InterpolationMode.BICUBIC)
    augmented, plain = (transforms.Compose([*first, transforms.ToTensor()]) for first in ([crop], []))
    train = torch.utils.data.DataLoader(Digits(slice(1102), augmented), config.batch_size, shuffle=True, drop_last=True)
    validation, test = (
        torch.utils.data.DataLoader(Digits(rows, plain), 128) for rows in (slice(1102, 1297), slice(1297, None))
    )
    model = Classifier(config.learning_rate, config.weight_decay, config.steps, config.width)
    trainer = lightning.Trainer(
        max_steps=config.steps,
        check_val_every_n_epoch=None,
        val_check_interval=config.steps,
        default_root_dir=HydraConfig.get().runtime.output_dir,
    )
    trainer.fit(model, train, validation)
    trainer.test(model, test)


if __name__ == "__main__":
    main()
