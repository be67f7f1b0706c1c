"""Finds a prepared TensorFlow Datasets builder. This is the only module that imports `tensorflow_datasets`."""

from pathlib import Path
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds

from expkit.data.tfds import remote
from expkit.errors import UsageError, suggest
from expkit.runtime import internals
from expkit.storage import locks


def prepared_builder(name: str, data_dir: Path | str | None, download: bool) -> Any:
    """Returns the builder of a data set that is prepared as TFRecord files, preparing it first if `download` allows."""
    # TFDS looks for cloud credentials whenever it accesses its bucket or its index of community data sets.
    internals.keep_tfds_offline()
    if "://" in str(data_dir):
        data_dir, download = remote.readable(str(data_dir), name), False
    with tfds.core.visibility.set_availables_tmp([tfds.core.visibility.DatasetType.TFDS_PUBLIC]):
        builder = _builder(name, data_dir)
        if not builder.is_prepared():
            if not download:
                raise UsageError(_not_prepared(name, builder))
            builder = _prepare(name, builder, data_dir)
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise UsageError(
            f"{builder.data_dir} holds {builder.info.file_format.value} files. "
            "Prepare it with file_format='tfrecord' in another data_dir."
        )
    return builder


def flat_features(features: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the features by their keys in a record, as in 'objects/label'."""
    if not isinstance(features, tfds.features.FeaturesDict):
        return {prefix.removesuffix("/"): features}
    return {
        key: leaf
        for name in sorted(features)
        for key, leaf in flat_features(features[name], f"{prefix}{name}/").items()
    }


def is_image(feature: Any) -> bool:
    return isinstance(feature, tfds.features.Image)


def is_label(feature: Any) -> bool:
    return isinstance(feature, tfds.features.ClassLabel) and bool(feature.num_classes)


def tensor_spec(feature: Any, title: str) -> tf.TensorSpec:
    """Describes a feature as expkit passes it on: one dense tensor, with float32 in place of float64."""
    spec = feature.get_tensor_spec()
    if not isinstance(spec, tf.TensorSpec):
        raise UsageError(f"{title} is not one dense tensor. List the features to read in dataset.tfds.features.")
    return tf.TensorSpec(spec.shape, tf.float32 if spec.dtype == tf.float64 else spec.dtype)


def decoder(features: dict[str, Any]) -> Any:
    """Returns a function that decodes these features of a record and skips all others."""
    return tfds.features.FeaturesDict(features).deserialize_example


def _builder(name: str, data_dir: Path | str | None) -> Any:
    try:
        parsed, options = tfds.core.naming.parse_builder_name_kwargs(name)
    except ValueError:
        raise UsageError(f"{name!r} is no TFDS name. Write it like 'cifar10' or 'imagenette/160px:1.0.0'.") from None
    if parsed.namespace:
        raise UsageError(f"{name!r} is a community data set. Prepare it with TFDS, then give its name and data_dir.")
    try:
        return tfds.builder(name, data_dir=data_dir, **({} if options else _current_version(parsed.name)))
    except tfds.core.registered.DatasetNotFoundError:
        root = tfds.core.Path(data_dir or tfds.core.constants.DATA_DIR).expanduser()
        on_disk = [folder.name for folder in root.glob("*") if folder.is_dir() and folder.name != "downloads"]
        if parsed.name in on_disk:
            raise UsageError(f"{root} has no {name!r}. It has {_prepared_names(root, parsed.name)}.") from None
        known = [*tfds.list_builders(with_community_datasets=False), *on_disk]
        raise UsageError(
            f"TFDS knows no data set {name!r}, and {root} holds none.{suggest(parsed.name, known)} "
            "A builder of your own needs an `import` line in the gin file."
        ) from None
    except Exception as error:  # Builders raise anything from AssertionError to ImportError.
        raise UsageError(f"TFDS cannot open {name!r}: {error}") from None


def _current_version(name: str) -> dict[str, str]:
    """Returns the builder's current version as a keyword argument, or nothing if it has none or has configs.

    Given an explicit version, TFDS reads the metadata from the prepared files and not from the builder's code, which
    may have changed since they were written.
    """
    try:
        builder_class = tfds.builder_cls(name)
    except tfds.core.registered.DatasetNotFoundError:
        return {}
    return (
        {"version": str(builder_class.VERSION)} if builder_class.VERSION and not builder_class.BUILDER_CONFIGS else {}
    )


def _prepare(name: str, builder: Any, data_dir: Path | str | None) -> Any:
    root = Path(builder.data_dir_root)
    try:
        root.mkdir(parents=True, exist_ok=True)
        # A trainer, a separate evaluator and the trials of a sweep may all start at once.
        with locks.lock(root / f".{builder.name}.lock"):
            if not builder.is_prepared():
                builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:
        raise UsageError(
            f"TFDS could not prepare {name!r} in {root}: {type(error).__name__}: {error}\n"
            "Without a network, prepare it on another machine and set data_dir to a copy."
        ) from None
    return _builder(name, data_dir)


def _not_prepared(name: str, builder: Any) -> str:
    others = _prepared_names(tfds.core.Path(builder.data_dir_root), builder.name)
    return (
        f"{name!r} is not prepared in {builder.data_dir}, and download is False. Set data_dir to where it is, or "
        f"download to True.{f' That data_dir has {others}.' if others else ''}"
    )


def _prepared_names(root: Any, name: str) -> str:
    files = [file for depth in ("*", "*/*") for file in (root / name).glob(f"{depth}/dataset_info.json")]
    versions = sorted(file.parent.relative_to(root) for file in files)
    return ", ".join(f"'{version.parent}:{version.name}'" for version in versions)
