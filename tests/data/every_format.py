"""Writes examples in each format and opens them. An example's number decides its inputs, and its place its name."""

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

from expkit import data
from expkit.experiments.medical.example import write_file
from tests.data.scans.files import save


def pixels(number):
    return np.random.default_rng(number).integers(0, 256, (6, 6, 3), np.uint8)


def stacked(numbers):
    """Labels follow the place, so a copy may have another one."""
    return {"image": np.stack(list(map(pixels, numbers))), "label": np.arange(len(numbers)) % 2}


def write_table(file, header, rows, groups):
    rows = (
        [[*header, "patient_id"], *([*row, group] for row, group in zip(rows, groups, strict=True))]
        if groups
        else [header, *rows]
    )
    file.write_text("\n".join(",".join(map(str, row)) for row in rows))
    return file


def arrays(folder, numbers, groups):
    return data.ArraySource(stacked(numbers) | ({"patient": groups} if groups else {}), ["a", "b"])


def indexed(folder, numbers, groups):
    class Own(data.IndexedSource):
        info = data.DataInfo(len(numbers), {"id": tf.TensorSpec([], tf.int32), "volume": tf.TensorSpec([6, 6, 3])})

        def read(self, index):
            return {"id": index, "volume": pixels(numbers[index])}

        def example_groups(self):
            return groups

    return Own()


def npz(folder, numbers, groups):
    own = stacked(numbers)
    np.savez(
        folder / "a.npz", x_train=own["image"], y_train=own["label"], **({"group_train": groups} if groups else {})
    )
    return data.npz(folder / "a.npz")


def images(folder, numbers, groups):
    for place, number in enumerate(numbers):
        Image.fromarray(pixels(number)).save(folder / f"{place:02}.png")
    rows = [[f"{place:02}.png", "ab"[place % 2]] for place in range(len(numbers))]
    return data.image_folder(write_table(folder / "a.csv", ["path", "label"], rows, groups), "all")


def table(folder, numbers, groups):
    rows = [[place, *np.random.default_rng(n).normal(size=6).round(4), place / 3] for place, n in enumerate(numbers)]
    file = write_table(folder / "a.csv", ["id", *"abcdef", "y"], rows, groups)
    return data.table(file, "y", kind="regression", validation_fraction=0)


def hdf5(folder, numbers, groups):
    for place, number in enumerate(numbers):
        subject = groups[place] if groups else f"{folder.name}-{place}"
        write_file(folder / f"train/{place}.hdf5", subject, {"scan": pixels(number)}, {"grade": place % 2})
    return data.hdf5(folder)


def scans(folder, numbers, groups):
    rows = [[save(folder / f"{place}.nii", pixels(number)).name] for place, number in enumerate(numbers)]
    return data.nifti(write_table(folder / "a.csv", ["image"], rows, groups), "all")


def records(folder, numbers, groups):
    features = {"image": {"dtype": "uint8", "shape": [6, 6, 3], "encoding": "raw"}, "label": {"dtype": "int64"}}
    with tf.io.TFRecordWriter(str(folder / "a.tfrecord")) as writer:
        for place, number in enumerate(numbers):
            record = tf.train.Example()
            record.features.feature["image"].bytes_list.value.append(pixels(number).tobytes())
            record.features.feature["label"].int64_list.value.append(place % 2)
            record.features.feature["group"].bytes_list.value.append(groups[place].encode() if groups else b"")
            writer.write(record.SerializeToString())
    return data.example_records(folder, features | {"group": {"dtype": "string"}})


def prepared(folder, numbers, groups):
    features = {"image": tfds.features.Image(shape=(6, 6, 3)), "label": tfds.features.ClassLabel(names=["a", "b"])}
    examples = [
        (place, {"image": pixels(number), "label": place % 2, "patient": groups[place] if groups else ""})
        for place, number in enumerate(numbers)
    ]
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    with tfds.core.visibility.set_availables_tmp([tfds.core.visibility.DatasetType.TFDS_PUBLIC]):
        tfds.dataset_builders.store_as_tfds_dataset(
            name="own",
            version="1.0.0",
            features=tfds.features.FeaturesDict(features | {"patient": tfds.features.Text()}),
            split_datasets={"train": iter(examples)},
            data_dir=folder,
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
            disable_shuffling=True,
        )
    return data.tfds("own", data_dir=folder, download=False)


def pipeline(folder, numbers, groups):
    features = stacked(numbers) | ({"subject": groups} if groups else {})
    return data.from_tf_data(lambda: tf.data.Dataset.from_tensor_slices(features), batched=False)


FORMATS = [arrays, indexed, npz, images, table, hdf5, scans, records, prepared, pipeline]
