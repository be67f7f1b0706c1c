"""Trains the network of segment.gin on a constant batch for ever, and after each lap prints a line and waits for one.

python -m benchmarks.pytorch.unet contiguous_format|channels_last_3d STEPS_PER_LAP DEPTH X Y Z
"""

import sys

import torch
from torch import nn
from torch.nn import functional

_WIDTH, _CLASSES, _BATCH = 16, 3, 2


def _level(inputs: int, width: int, stride: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels, step in ((inputs, stride), (width, 1)):
        layers += [
            nn.Conv3d(channels, width, 3, step, 1, bias=False),
            nn.BatchNorm3d(width),
            nn.LeakyReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


class _UNet(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        widths = [_WIDTH * 2**level for level in range(depth - 1)]
        self.down = nn.ModuleList([_level(1, _WIDTH, 1), *(_level(width, 2 * width, 2) for width in widths)])
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in reversed(widths))
        self.up = nn.ModuleList(_level(2 * width, width, 1) for width in reversed(widths))
        self.logits = nn.Conv3d(_WIDTH, _CLASSES, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for level in self.down:
            skips.append(x := level(x))
        for enlarge, level, skip in zip(self.enlarge, self.up, reversed(skips[:-1]), strict=True):
            x = level(torch.cat([skip, enlarge(x)], 1))
        return self.logits(x)


def main(layout: str, steps: int, depth: int, *patch: int) -> None:
    memory_format = getattr(torch, layout)
    network = _UNet(depth).to(memory_format=memory_format)
    optimizer = torch.optim.AdamW(network.parameters(), 0.005, (0.9, 0.99), weight_decay=0.1)
    images = torch.randn(_BATCH, 1, *patch).to(memory_format=memory_format)
    masks = torch.randint(_CLASSES, (_BATCH, *patch))
    targets, space = functional.one_hot(masks, _CLASSES).movedim(-1, 1).float(), (2, 3, 4)
    while True:
        for _ in range(steps):
            logits = network(images)
            probabilities = logits.softmax(1)
            dice = 2 * (probabilities * targets).sum(space) / (probabilities + targets).sum(space)
            optimizer.zero_grad()
            (1 - dice.mean() + functional.cross_entropy(logits, masks)).backward()
            optimizer.step()
        print("lap", flush=True)
        input()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
