"""Fetches a split's decoded images from memory, else from the disk cache, else from their files."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from expkit.data.images import decoding
from expkit.data.images.decoded_cache import DecodedCache
from expkit.data.images.decoder import Decoder, read_file
from expkit.errors import UsageError

ADVICE = "Mend or remove it, or set dataset.image_folder.skip_unreadable = True."


class Store:
    """The pixels of one split. It is thread-safe, and gives the same values wherever they come from.

    Args:
        facts: The `survey.FACTS` of each file.
    """

    def __init__(
        self, root: Path, paths: Sequence[str], facts: np.ndarray, decoder: Decoder, memory_bytes: int, disk_bytes: int
    ) -> None:
        self.root, self.facts, self.decoder = root, facts, decoder
        self._folder, self._paths = f"{root}/", paths
        self._memory: dict[int, np.ndarray] = {}
        self._room, self._lock = memory_bytes, threading.Lock()
        areas = (
            np.full(len(paths), math.prod(decoder.size))
            if decoder.size
            else facts["height"].astype(int) * facts["width"]
        )
        key = "\0".join([str(root), decoder.identity, *paths])
        lengths = areas * decoder.channels * decoder.dtype.itemsize
        self._disk = DecodedCache(key, lengths, facts["file"], disk_bytes) if disk_bytes else None

    def one(self, index: int) -> np.ndarray:
        """Returns an image, which the caller must not change."""
        if (image := self._memory.get(index)) is None:
            size = self.decoder.size or (self.facts["height"][index], self.facts["width"][index])
            place = np.empty((1, *size, self.decoder.channels), self.decoder.dtype)
            is_cached = self._disk and place.size and not self._disk.read([index], place, [0])
            self._remember(index, image := place[0] if is_cached else self._decode(index, place.shape[1:]))
        return image

    def batch(self, indices: list[int]) -> np.ndarray:
        """Returns images of the decoder's size as one array."""
        assert self.decoder.size
        batch = np.empty((len(indices), *self.decoder.size, self.decoder.channels), self.decoder.dtype)
        absent = []
        for row, index in enumerate(indices):
            if index in self._memory:
                batch[row] = self._memory[index]
            else:
                absent.append(row)
        for row in self._disk.read(indices, batch, absent) if self._disk and absent else absent:
            batch[row] = self._decode(indices[row], batch.shape[1:])
        for row in absent if batch[0].nbytes <= self._room else ():
            self._remember(indices[row], batch[row])
        return batch

    def _decode(self, index: int, expected: tuple[int, ...]) -> np.ndarray:
        path = self._paths[index]
        path = path if path.startswith("/") else self._folder + path
        try:
            image = self.decoder(path, data := read_file(path))
        except decoding.UnreadableImage as error:
            raise UsageError(f"{error} {ADVICE}") from None
        except OSError as error:
            raise UsageError(f"{decoding.explained(path, error)} {ADVICE}") from None
        if self._disk and image.shape == expected:
            self._disk.write(index, np.ascontiguousarray(image), data)
        return image

    def _remember(self, index: int, image: np.ndarray) -> None:
        if image.nbytes <= self._room:
            with self._lock:
                if image.nbytes <= self._room and index not in self._memory:
                    self._memory[index] = image.copy()  # It may be a view of a whole batch.
                    self._room -= image.nbytes
