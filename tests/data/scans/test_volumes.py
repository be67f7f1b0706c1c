import itertools

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from expkit import UsageError
from expkit.data.scans import resampling, volumes
from expkit.data.scans.grid import Grid
from tests.data.scans import files

OBLIQUE = np.array([[0.79, -0.2, 0, 11], [0.11, 1.49, 0.1, -7], [0, -0.05, 3, 40], [0, 0, 0, 1]])
ORIENTATIONS = [
    np.array(list(zip(order, signs, strict=True)))
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def test_all_48_orientations_read_alike_and_masks_are_written_back_in_each(tmp_path):
    values, labels = files.image(), np.random.default_rng(0).integers(0, 4, files.SHAPE, np.uint8)
    for orientation in ORIENTATIONS:
        stored = nibabel.Nifti1Image(values, OBLIQUE).as_reoriented(orientation)
        nibabel.save(stored, tmp_path / "scan.nii")
        image, header, _ = volumes.read_image([tmp_path / "scan.nii"])
        np.testing.assert_array_equal(image[..., 0], values)
        np.testing.assert_allclose(header.affine, OBLIQUE, atol=1e-4)

        volumes.write_mask(tmp_path / "mask.nii.gz", labels, header, "test")
        written = nibabel.load(tmp_path / "mask.nii.gz")
        np.testing.assert_array_equal(written.affine, nibabel.load(tmp_path / "scan.nii").affine)
        np.testing.assert_array_equal(written.dataobj, nibabel.apply_orientation(labels, orientation))


def test_slopes_units_and_a_fourth_axis(tmp_path):
    stored = nibabel.Nifti1Image(np.arange(420, dtype=np.int16).reshape(6, 7, 5, 2), np.diag([1e-3, 2e-3, 3e-3, 1]))
    stored.header.set_slope_inter(0.5, -1024)
    stored.header.set_xyzt_units("meter")
    nibabel.save(stored, tmp_path / "scan.nii.gz")
    image, header, _ = volumes.read_image([tmp_path / "scan.nii.gz"])
    np.testing.assert_array_equal(image, np.arange(420).reshape(6, 7, 5, 2) * 0.5 - 1024)
    assert header.spacing == (1, 2, 3)

    volumes.write_mask(tmp_path / "mask.nii", files.mask(), header, "test")
    written = nibabel.load(tmp_path / "mask.nii")
    np.testing.assert_array_equal(written.get_fdata(), files.mask())
    assert written.header.get_xyzt_units()[0] == "meter"


def test_a_mask_may_be_stored_as_floats_and_in_another_orientation(tmp_path):
    header = volumes.Header.read(files.save(tmp_path / "scan.nii", files.image(), OBLIQUE))
    labels = files.mask(values=(3, 200))
    nibabel.save(
        nibabel.Nifti1Image(labels * np.float32(1.00001), OBLIQUE).as_reoriented(ORIENTATIONS[29]), tmp_path / "m.nii"
    )
    np.testing.assert_array_equal(volumes.read_mask(tmp_path / "m.nii", header), labels)


@pytest.mark.parametrize(
    ("values", "affine", "message"),
    [
        (files.mask((6, 7, 4)), np.eye(4), r"has the shape \[6, 7, 4\]"),
        (files.mask(), np.diag([1, 1, 2, 1]), "lies up to 4 mm away"),
        (files.mask(), np.diag([-1, 1, 1, 1]), "lies up to 5 mm away"),
        (files.mask() / np.float32(4), np.eye(4), "holds the value 0.25"),
        (files.mask().astype(np.int8) - 1, np.eye(4), "holds the value -1"),
        (np.stack([files.mask()] * 2, -1), np.eye(4), "has 2 volumes"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused_by_name(tmp_path, values, affine, message):
    header = volumes.Header.read(files.save(tmp_path / "scan.nii", files.image()))
    with pytest.raises(UsageError, match=rf"wrong\.nii {message}"):
        volumes.read_mask(files.save(tmp_path / "wrong.nii", values, affine), header)


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz"])
@pytest.mark.parametrize("kept", [0, 100, 500])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    file = files.save(tmp_path / name, files.image())
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UsageError, match=f"{name} is truncated"):
        volumes.read_image([file])


@pytest.mark.parametrize("shape", [(6, 7, 5), (13, 3, 5), (2, 20, 11), (1, 7, 1)])
def test_resampling_equals_scipys(shape):
    image = files.image(shape=(6, 7, 5, 2))
    expected = ndimage.zoom(image, np.divide((*shape, 2), image.shape), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(resampling.resized_image(image, shape), expected, rtol=1e-5)


def test_resampled_classes_do_not_mix_into_a_third():
    classes = np.zeros((4, 4, 4), np.uint8)
    classes[2:] = 2
    assert resampling.resized_classes(classes, (8, 5, 3))[:, 0, 0].tolist() == [0] * 4 + [2] * 4


def test_mri_is_standardised_by_its_own_tissue_and_ct_by_the_training_set(tmp_path):
    values = files.image(shape=(6, 7, 5, 2))
    values[:2] = 0
    grid = Grid([1, 1, 1], ["mri", "ct"], [{}, {"low": 20, "high": 80, "mean": 50, "deviation": 10}])
    image = grid.box(grid.resampled([files.save(tmp_path / "a.nii", values)])[0], [-1, 0, 0], [7, 7, 5])
    tissue = values[2:, ..., 0]
    np.testing.assert_allclose(image[1:, ..., 0], (values[..., 0] - tissue.mean()) / tissue.std(), atol=1e-5)
    np.testing.assert_allclose(image[1:, ..., 1], (values[..., 1].clip(20, 80) - 50) / 10, atol=1e-5)
    assert not image[0].any()


def saved(path, values, sform=None, qform=None):
    image = nibabel.Nifti1Image(values, None)
    image.header.set_sform(sform, 0 if sform is None else 2)
    image.header.set_qform(qform, 0 if qform is None else 1)
    nibabel.save(image, path)
    return path


SCANNER = np.diag([2.0, 2, 3, 1])
REGISTERED = np.array([[0, -2.1, 0, 9], [1.9, 0.1, 0, -30], [0, 0, 3, 4], [0, 0, 0, 1]])


@pytest.mark.parametrize("forms", [(None, SCANNER), (SCANNER, SCANNER), (REGISTERED, None), (None, None)])
def test_a_mask_lies_on_a_registered_image_by_either_form_or_by_its_voxels(tmp_path, forms):
    image, header, _ = volumes.read_image([saved(tmp_path / "a.nii", files.mask(), REGISTERED, SCANNER)])
    found = volumes.read_mask(saved(tmp_path / "m.nii", files.mask(), *forms), header)
    np.testing.assert_array_equal(found, image[..., 0])
    np.testing.assert_array_equal(found, nibabel.as_closest_canonical(nibabel.load(tmp_path / "a.nii")).dataobj)


def test_forms_that_give_two_readings_or_belong_to_two_channels_are_not_reconciled(tmp_path):
    mirrored = SCANNER @ [[-1, 0, 0, 5], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    header = volumes.Header.read(saved(tmp_path / "a.nii", files.image(), mirrored, SCANNER))
    plain = saved(tmp_path / "m.nii", files.mask(), SCANNER, SCANNER)
    with pytest.raises(UsageError, match="in one direction by the sform and in another by the qform"):
        volumes.read_mask(plain, header)
    with pytest.raises(UsageError, match="lies up to"):
        volumes.read_image([plain, saved(tmp_path / "b.nii", files.image(), REGISTERED, SCANNER)])


def test_a_file_with_neither_form_is_not_mirrored(tmp_path):
    image, header, _ = volumes.read_image([saved(tmp_path / "a.nii", files.image())])
    np.testing.assert_array_equal(image[..., 0], files.image())
    volumes.write_mask(tmp_path / "m.nii", files.mask(), header, "test")
    written = nibabel.load(tmp_path / "m.nii")
    np.testing.assert_array_equal(written.dataobj, files.mask())
    assert written.header["sform_code"] == written.header["qform_code"] == 0


def test_a_mask_that_has_lost_its_geometry_is_to_get_the_images_header(tmp_path):
    header = volumes.Header.read(files.save(tmp_path / "a.nii", files.image(), np.diag([-0.8, -0.8, 2, 1])))
    with pytest.raises(UsageError, match="identity affine, copy the header"):
        volumes.read_mask(files.save(tmp_path / "m.nii", files.mask()), header)


def test_nnunets_normalisations_equal_numpys(tmp_path):
    values = files.image(shape=(6, 7, 5, 4))
    values[2] = 0
    values[..., 2] -= 40
    names = ["noNorm", "zscore", "rescale_to_0_1", "RGB_to_0_1"]
    scans = {"channels": names, "intensities": [{"is_ct": False}] * 4, "spacing": [1, 1, 1]}
    grid = Grid.choose(scans, None, None, "task")
    kept, standard, rescaled, rgb = np.moveaxis(values, -1, 0)
    expected = [kept, (standard - standard.mean()) / standard.std(), (rescaled + 40) / np.ptp(rescaled), rgb / 255]
    image = grid.finished(grid.resampled([files.save(tmp_path / "a.nii", values)])[0])
    np.testing.assert_allclose(image, np.stack(expected, axis=-1), atol=1e-5)
    with pytest.raises(UsageError, match="outside 0 to 255"):
        grid.resampled([files.save(tmp_path / "a.nii", values * 9)])
