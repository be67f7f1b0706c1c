"""The same network, loss and optimizer in PyTorch, fed by torchvision's transforms in a `DataLoader`."""

import os
from collections.abc import Iterator

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision import transforms

_VIEW = transforms.Compose(
    [
        transforms.RandomResizedCrop(32, scale=(0.1, 1.0), interpolation=transforms.InterpolationMode.BICUBIC),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.ToTensor(),
    ]
)


class _Pairs(torch.utils.data.Dataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self._images, self._labels = images, labels

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        image = Image.fromarray(self._images[index])
        return _VIEW(image), _VIEW(image), int(self._labels[index])

    def __len__(self) -> int:
        return len(self._images)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = encoder = torchvision.models.resnet18(zero_init_residual=True)
        encoder.conv1, encoder.maxpool, encoder.fc = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity(), nn.Identity()
        encoder.layer1[0].downsample = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64))
        hidden = [(nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512), nn.ReLU()) for _ in range(2)]
        self.head = nn.Sequential(*hidden[0], *hidden[1], nn.Linear(512, 128, bias=False), nn.BatchNorm1d(128))
        self.probe = nn.Linear(512, 10)

    def forward(self, views: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Returns the loss for all first views followed by all second views."""
        features = self.encoder(views)
        projections, logits = self.head(features), self.probe(features.detach())
        with torch.autocast(views.device.type, enabled=False):
            unit = functional.normalize(projections.float())
            similarities = (unit @ unit.T / 0.5).fill_diagonal_(-1e9)
            partners = torch.arange(len(unit), device=views.device).roll(len(labels))
            contrast = 2 * functional.cross_entropy(similarities, partners)
            return contrast + functional.cross_entropy(logits.float(), labels.repeat(2))


@torch.no_grad()
def _scale_as_lars(weights: list[torch.Tensor]) -> None:
    """Applies LARS's weight decay and trust ratio to the gradients in a few fused calls. SGD adds the momentum."""
    gradients = [weight.grad for weight in weights]
    torch._foreach_add_(gradients, weights, alpha=1e-4)
    own, theirs = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
    torch._foreach_mul_(gradients, torch.where((own > 0) & (theirs > 0), 0.001 * own / theirs, 1.0).unbind())


def laps(images: np.ndarray, labels: np.ndarray, steps: int, batch_size: int, bfloat16: bool) -> Iterator[float]:
    """Yields the loss after every `steps` steps. The loader has a worker for every core."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    network = Network().to(device, memory_format=torch.channels_last)
    kernels = [weight for name, weight in network.named_parameters() if weight.ndim > 1 and "probe" not in name]
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, fused=True)
    pairs = _Pairs(images, labels)
    loader = torch.utils.data.DataLoader(
        pairs,
        batch_size,
        sampler=torch.utils.data.RandomSampler(pairs, num_samples=10**9),
        num_workers=len(os.sched_getaffinity(0)),
        pin_memory=device == "cuda",
        multiprocessing_context="spawn",  # A fork could hang on the threads that JAX has started.
    )
    for number, batch in enumerate(loader, start=1):
        first, second, classes = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            loss = network(torch.cat([first, second]).contiguous(memory_format=torch.channels_last), classes)
        optimizer.zero_grad()
        loss.backward()
        _scale_as_lars(kernels)
        optimizer.step()
        if number % steps == 0:
            yield loss.item()
