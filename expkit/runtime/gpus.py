"""What the environment says about this machine's GPUs. It needs no TensorFlow, and starts no CUDA."""

import os
from pathlib import Path

DRIVER = Path("/proc/driver/nvidia")

# What TensorFlow printed about CUDA while it loaded. Without a driver, it is kept from the console as noise.
complaints: list[str] = []


def visible() -> list[str]:
    """Returns the names by which CUDA_VISIBLE_DEVICES can choose among this process's GPUs."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index, _ in enumerate(DRIVER.glob("gpus/*"))]
    return [gpu for gpu in named.split(",") if gpu.strip() not in ("", "-1")]


def are_allocated() -> bool:
    """Whether Slurm has given this process GPUs, and CUDA_VISIBLE_DEVICES does not hide them."""
    is_hidden = "CUDA_VISIBLE_DEVICES" in os.environ and not visible()
    return os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0" and not is_hidden


def why_unusable() -> str:
    """Returns the likely reason why TensorFlow finds no GPU, with its own words."""
    if DRIVER.exists():
        reason = "Its CUDA libraries did not load. Install them with: pip install 'expkit[gpu]'"
    else:
        reason = "The NVIDIA driver is not visible here. A container needs Apptainer's --nv or Docker's --gpus."
    return reason + "".join(f"\n  {line}" for line in complaints)
