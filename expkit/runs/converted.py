"""The files for other runtimes that stand beside a SavedModel, each with a JSON file that describes it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from expkit.errors import RunError, UsageError
from expkit.storage import atomic

log = logging.getLogger(__name__)

FILES = {"onnx": "model.onnx", "litert": "model.tflite", "litert_int8": "model_int8.tflite"}


def is_own(path: Path) -> bool:
    return _description(path).exists()


def require_replaceable(path: Path) -> None:
    if path.exists() and not is_own(path):
        raise UsageError(f"The export would replace {path}, which expkit did not write. Move it, or use --output.")


def publish(path: Path, content: bytes, description: dict[str, Any]) -> None:
    """Writes a file, which is never there without its description. That must have the export's `digest`."""
    path.unlink(missing_ok=True)
    for file in (path, _description(path)):
        atomic.recover(path.parent, file.name)
    atomic.write_json(_description(path), description)
    atomic.write_bytes(path, content)


def remove_outdated(folder: Path, digest: Callable[[], str]) -> None:
    """Deletes the files that expkit converted from another export than the one with this digest."""
    for format, name in FILES.items():
        if not (description := _description(folder / name)).exists():
            continue
        try:
            is_current = atomic.read_json(description).get("digest") == digest()
        except RunError:
            is_current = False
        if not is_current:
            log.info("%s had other weights, and is removed. --mode=export --format=%s writes it anew.", name, format)
            (folder / name).unlink(missing_ok=True)
            description.unlink()


def _description(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")
