"""The same networks, loss and optimizer in PyTorch, fed by torchvision's transforms or by one constant batch."""

import itertools
import os
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from benchmarks.accelerator.workloads import Workload

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_WORKERS = len(os.sched_getaffinity(0))
QUEUED = 2 * _WORKERS  # The loader's default.


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


class _Pairs(torch.utils.data.Dataset):
    def __init__(self, workload: Workload, images: np.ndarray, labels: np.ndarray) -> None:
        self._images, self._labels = torch.from_numpy(images), labels  # The workers share a tensor's memory.
        bicubic, strength = transforms.InterpolationMode.BICUBIC, workload.jitter
        blur = transforms.RandomApply([transforms.GaussianBlur(workload.view // 20 * 2 + 1)], 0.5)
        self._view = transforms.Compose(
            [
                transforms.RandomResizedCrop(workload.view, scale=(0.1, 1.0), interpolation=bicubic),
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(*[0.8 * strength] * 3, 0.2 * strength)], 0.8),
                transforms.RandomGrayscale(0.2),
                transforms.ToTensor(),
                *([blur] if workload.view > 32 else []),
            ]
        )

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        image = Image.fromarray(self._images[index].numpy())
        return self._view(image), self._view(image), int(self._labels[index])

    def __len__(self) -> int:
        return len(self._images)


def loaded(workload: Workload, images: np.ndarray, labels: np.ndarray, batch_size: int) -> Iterable[Batch]:
    """Returns endless augmented batches, from a loader with a worker for every core."""
    pairs = _Pairs(workload, images, labels)
    return torch.utils.data.DataLoader(
        pairs,
        batch_size,
        sampler=torch.utils.data.RandomSampler(pairs, num_samples=10**9),
        num_workers=_WORKERS,
        pin_memory=_device() == "cuda",
        multiprocessing_context="spawn",  # A fork could hang on the threads that JAX has started.
    )


def constant(workload: Workload, batch_size: int) -> Iterator[Batch]:
    """Returns the same batch for ever, which is on the device already."""
    first, second = torch.rand(2, batch_size, 3, workload.view, workload.view, device=_device())
    return itertools.repeat((first, second, torch.arange(batch_size, device=_device()) % workload.classes))


class Network(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._temperature = workload.temperature
        if workload.view > 32:
            encoder = torchvision.models.resnet50(zero_init_residual=True)
        else:
            encoder = torchvision.models.resnet18(zero_init_residual=True)
            encoder.conv1, encoder.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
            encoder.layer1[0].downsample = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64))
        width, encoder.fc, self.encoder = encoder.fc.in_features, nn.Identity(), encoder
        hidden = [(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(2)]
        self.head = nn.Sequential(*hidden[0], *hidden[1], nn.Linear(width, 128, bias=False), nn.BatchNorm1d(128))
        self.probe = nn.Linear(width, workload.classes)

    def forward(self, views: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Returns the loss for all first views followed by all second views."""
        features = self.encoder(views)
        projections, logits = self.head(features), self.probe(features.detach())
        with torch.autocast(views.device.type, enabled=False):
            unit = functional.normalize(projections.float())
            itself = torch.eye(len(unit), dtype=torch.bool, device=views.device)
            similarities = (unit @ unit.T / self._temperature).masked_fill(itself, -1e9)
            partners = torch.arange(len(unit), device=views.device).roll(len(labels))
            contrast = 2 * functional.cross_entropy(similarities, partners)
            return contrast + functional.cross_entropy(logits.float(), labels.repeat(2))


def operations_per_pair(workload: Workload) -> float:
    """Counts the floating-point operations of the convolutions and matrix products, forward and backward."""
    with FlopCounterMode(display=False) as counter:
        Network(workload)(torch.rand(2, 3, workload.view, workload.view), torch.zeros(1, dtype=torch.long)).backward()
    return counter.get_total_flops()


@torch.no_grad()
def _scale_as_lars(weights: list[torch.Tensor]) -> None:
    """Applies LARS's weight decay and trust ratio to the gradients in a few fused calls. SGD adds the momentum."""
    gradients = [weight.grad for weight in weights]
    torch._foreach_add_(gradients, weights, alpha=1e-4)
    own, theirs = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
    torch._foreach_mul_(gradients, torch.where((own > 0) & (theirs > 0), 0.001 * own / theirs, 1.0).unbind())


def steps(workload: Workload, batches: Iterable[Batch], precision: str, compiles: bool) -> Iterator[torch.Tensor]:
    """Takes a step for each item, and yields its loss as a vector without waiting for it."""
    device = _device()
    torch.backends.cudnn.benchmark = True
    network = Network(workload).to(device, memory_format=torch.channels_last)
    kernels = [weight for name, weight in network.named_parameters() if weight.ndim > 1 and "probe" not in name]
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, fused=True)
    forward = torch.compile(network, dynamic=False) if compiles else network
    for batch in batches:
        first, second, classes = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device, torch.bfloat16, enabled=precision != "float32"):
            loss = forward(torch.cat([first, second]).contiguous(memory_format=torch.channels_last), classes)
        optimizer.zero_grad()
        loss.backward()
        _scale_as_lars(kernels)
        optimizer.step()
        yield loss.detach()[None]
