"""Writes a small data set in the layout that medical.gin reads: python -m expkit.experiments.medical.example FOLDER

The image is real: the stained colon tissue that scikit-image ships. The rest is synthetic. Its 64 tiles serve as
subjects, the masks come from thresholding the brown DAB stain, and the class says whether a tile is mostly stained.
"""

import importlib.resources
import json
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image

from expkit.errors import needs_extra

_TILE, _PATCH = 64, 32
# The split of each row of tiles. Splitting by rows leaves few patches with a neighbour in another split.
_SPLITS = ("train", "train", "validation", "train", "train", "train", "test", "test")
_UNLABELLED_EVERY = 7


def write_file(
    path: Path,
    subject: str,
    inputs: Mapping[str, npt.ArrayLike],
    labels: Mapping[str, npt.ArrayLike],
    one_hot: Collection[str] = (),
) -> None:
    """Writes one example with the HDF5 attributes that expkit reads. `one_hot` names the labels that are one-hot."""
    import h5py

    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs["sample_name"] = subject
        for name, array in inputs.items():
            file.create_dataset(f"feature/{name}", data=array)
        for name, array in labels.items():
            file.create_dataset(f"label/{name}", data=array).attrs["one_hot"] = name in one_hot


def write(folder: Path) -> None:
    from skimage import color, filters

    # skimage.data is avoided because it would download the file if it were missing.
    with (importlib.resources.files("skimage") / "data/ihc.png").open("rb") as file:
        pixels = np.asarray(Image.open(file).convert("RGB"))
    stain = filters.gaussian(color.rgb2hed(pixels)[..., 2], sigma=2)
    mask = (stain > filters.threshold_otsu(stain)).astype(int)
    counts = [0, 0]
    for number, (row, column) in enumerate(np.ndindex(len(_SPLITS), len(_SPLITS))):
        subject, split = f"tile{number:02}", _SPLITS[row]
        top, left = row * _TILE, column * _TILE
        stained = int(mask[top : top + _TILE, left : left + _TILE].mean() > 0.5)
        known = number % _UNLABELLED_EVERY > 0
        counts[stained] += known and split == "train"
        for patch, (down, right) in enumerate(_PATCH * np.array(list(np.ndindex(2, 2)))):
            window = np.s_[top + down : top + down + _PATCH, left + right : left + right + _PATCH]
            labels = {
                "mask": np.eye(2, dtype=np.uint8)[mask[window]],
                "stained": np.eye(2, dtype=np.int8)[stained] if known else np.full(2, -1, np.int8),
            }
            image = (pixels[window] / 255).astype(np.float16)
            write_file(folder / split / f"{subject}_patch_{patch}.hdf5", subject, {"feature": image}, labels, labels)
    weights = {str(index): sum(counts) / (2 * count) for index, count in enumerate(counts)}
    (folder / "class_weights.json").write_text(json.dumps({"stained": weights}))


def main(arguments: list[str]) -> str | None:
    """Returns an error message, or None on success."""
    if not (complaint := write_into(arguments, write, __doc__)):
        print(f"Wrote {len(list(Path(arguments[0]).glob('*/*.hdf5')))} patches to {arguments[0]}.")
    return complaint


def write_into(arguments: list[str], write: Callable[[Path], None], usage: str | None) -> str | None:
    """Fills the new folder that a command line names. Returns an error message, or None on success."""
    if len(arguments) != 1 or arguments[0].startswith("-"):
        return usage
    folder = Path(arguments[0])
    try:
        if folder.exists() and any(folder.iterdir()):
            return f"{folder} is not empty. Name a new folder."
        write(folder)
    except ModuleNotFoundError as error:
        return f"{error}. {needs_extra('examples', 'The example')}"
    except OSError as error:
        return f"{folder} could not be written: {error}"
    return None


if __name__ == "__main__":
    if complaint := main(sys.argv[1:]):
        print(complaint, file=sys.stderr)
        sys.exit(2)
