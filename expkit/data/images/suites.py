"""Suites: several evaluation sets, named `<suite>.<member>`, whose scores are averaged."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from expkit.data.images.corruptions import CORRUPTIONS, CorruptedSource, Seed, Severity
from expkit.data.source import Source
from expkit.data.tfds.source import tfds
from expkit.errors import UsageError
from expkit.parameters import DatasetFactory, Operating
from expkit.registry import register
from expkit.runs import leaks

# TFDS has four more corruptions, which the benchmark reserves for validation.
CIFAR10_C = (
    *("brightness", "contrast", "defocus_blur", "elastic", "fog", "frost", "frosted_glass_blur", "gaussian_noise"),
    *("impulse_noise", "jpeg_compression", "motion_blur", "pixelate", "shot_noise", "snow", "zoom_blur"),
)
_CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


@register("dataset")
def corruption_suite(
    source: DatasetFactory,
    corruptions: Sequence[str] = tuple(CORRUPTIONS),
    severity: Severity = 5,
    seed: Seed = 0,
    name: str = "corrupted",
) -> Mapping[str, Source]:
    """Corrupted copies of another data set, as the evaluation sets `<name>.<corruption>`.

    Args:
        source: The data set to corrupt. It must give one split with uint8 images.
        corruptions: The names of the corruptions. Each gives one evaluation set.
        severity: The strength, from 1 (mildest) to 5.
        seed: The seed for the noise and the direction of motion blur. `Experiment.seed` does not affect them.
        name: The suite's name. The mean of each metric over its sets is reported as `<name>/<metric>`.
    """
    names = _set_names("dataset.corruption_suite", name, corruptions)
    clean = source()
    return {names[corruption]: CorruptedSource(clean, corruption, severity, seed) for corruption in corruptions}


@register("dataset")
def cifar10_c(
    corruptions: Sequence[str] = CIFAR10_C,
    severity: Severity = 5,
    split: str = "test",
    data_dir: Operating[Path | str | None] = None,
    download: Operating[bool] = True,
    name: str = "corrupted",
) -> Mapping[str, Source]:
    """CIFAR-10-C from TFDS's `cifar10_corrupted`, as the evaluation sets `<name>.<corruption>`.

    Args:
        corruptions: The TFDS names of the corruptions. Each gives one evaluation set.
        severity: The strength, from 1 (mildest) to 5.
        split: 'test', or a slice of it.
        data_dir: The TFDS data directory. The default is `$TFDS_DATA_DIR`, or else `~/tensorflow_datasets`.
        download: Whether to download and prepare the sets that are not in `data_dir`.
        name: The suite's name. The mean of each metric over its sets is reported as `<name>/<metric>`.
    """
    names = _set_names("dataset.cifar10_c", name, corruptions)
    sets = {}
    for corruption in corruptions:
        source = sets[names[corruption]] = tfds(f"cifar10_corrupted/{corruption}_{severity}", split, data_dir, download)
        # TFDS gives these classes numbers but gives those of `cifar10` names, which would look like a mismatch.
        source.info = dataclasses.replace(source.info, class_names=_CIFAR10_CLASSES)
    return sets


def members(scores: Mapping[str, float]) -> dict[str, list[str]]:
    """Returns the names of the sets in each suite, given the scores of all sets as `<set>/<metric>`."""
    sets = sorted({key.partition("/")[0] for key in scores})
    suites: dict[str, list[str]] = {}
    for name in sets:
        if "." in name:
            suites.setdefault(name.partition(".")[0], []).append(name)
    return suites


def means(scores: Mapping[str, float], skip_taken: bool = False) -> dict[str, float]:
    """Returns `<suite>/<metric>`, the unweighted mean over a suite's sets, for each metric that all of them have.

    Counts, such as `<suite>/examples`, are sums instead. Breakdowns, such as per-class scores, are left out. If a suite
    has the same name as a set, this raises `UsageError`, or skips the suite if `skip_taken` is set.
    """
    summary = {}
    for suite, sets in members(scores).items():
        if f"{suite}/examples" in scores:
            if skip_taken:
                continue
            raise UsageError(f"Experiment.eval_data has a set '{suite}', whose name the mean of '{sets[0]}' needs.")
        for owner, _, metric in (key.partition("/") for key in scores):
            if owner == sets[0] and "/" not in metric and all(f"{name}/{metric}" in scores for name in sets):
                values = [scores[f"{name}/{metric}"] for name in sets]
                summary[f"{suite}/{metric}"] = sum(values) if metric in leaks.COUNTS else statistics.fmean(values)
    return summary


def _set_names(selector: str, suite: str, corruptions: Sequence[str]) -> dict[str, str]:
    if not suite.isidentifier() or suite == "train":
        raise UsageError(f"{selector}.name cannot be {suite!r}. Use letters, digits and _, and not 'train'.")
    if not corruptions or len(set(corruptions)) < len(corruptions):
        raise UsageError(f"{selector}.corruptions must name at least one corruption, and none twice.")
    return {corruption: f"{suite}.{corruption}" for corruption in corruptions}
