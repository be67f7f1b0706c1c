"""NRRD, MetaImage, DICOM and pictures, against nibabel's reading of the same scan."""

import json
import locale
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from scipy.spatial.transform import Rotation

from expkit import UsageError, data
from expkit.data.scans import finder, survey, volumes
from expkit.experiments.medical.segmentation import masks
from tests.data.scans import files
from tests.data.scans.test_scan_layouts import everything, facts, file_names

VALUES, LABELS = np.int16(files.image() * 9 - 400), np.random.default_rng(0).integers(0, 4, files.SHAPE, np.uint8)


def affine(angles, signs=(1, 1, 1)):
    turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    return nibabel.affines.from_matvec(turn * np.multiply([0.8, 1.5, 3], signs), [11, -7, 40])


AFFINES = [affine([0, 0, 180]), affine([10, 80, -20], (1, 1, -1)), affine([95, 0, 12], (-1, 1, 1))]


def as_nibabel_reads(path, tmp_path):
    """Has ITK convert a file or a series to NIfTI."""
    names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    SimpleITK.WriteImage(SimpleITK.ReadImage(names), tmp_path / "converted.nii")
    return nibabel.as_closest_canonical(nibabel.load(tmp_path / "converted.nii", mmap=False))


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ""])
@pytest.mark.parametrize("placed", AFFINES)
def test_a_scan_reads_as_its_nifti_twin_and_its_mask_lies_on_it(tmp_path, suffix, placed):
    twin = files.save(tmp_path / "twin.nii", VALUES, placed)
    scan = files.convert(twin, tmp_path / f"a{suffix}") if suffix else files.series(tmp_path / "a", VALUES, placed)
    image, header, _ = volumes.read_image([scan])
    reference = nibabel.as_closest_canonical(nibabel.load(twin))
    np.testing.assert_array_equal(image[..., 0], reference.dataobj)
    np.testing.assert_allclose(header.affine, reference.affine, atol=1e-4)
    np.testing.assert_array_equal(volumes.read_image([scan, twin])[0][..., 1], image[..., 0])

    labels = np.uint8(image[..., 0] % 4)
    for name in (f"mask{suffix}", f"mask{suffix}", "other.nii.gz"):
        masks.write(tmp_path / name, labels, header, "test")
        written = as_nibabel_reads(tmp_path / name, tmp_path)
        np.testing.assert_array_equal(written.dataobj, labels)
        np.testing.assert_allclose(written.affine, reference.affine, atol=1e-3)
        np.testing.assert_array_equal(volumes.read_mask(tmp_path / name, header), labels)


@pytest.mark.parametrize(("space", "sign"), [("right-anterior-superior", 1), ("left-posterior-superior", -1)])
def test_an_nrrd_file_says_which_way_it_counts_and_may_have_channels(tmp_path, space, sign):
    values = files.image(shape=(2, 6, 7, 5))
    text = f"NRRD0004\ntype: float\ndimension: 4\nsizes: 2 6 7 5\nkinds: list domain domain domain\nspace: {space}\n"
    text += "space directions: none (1,0,0) (0,2,0) (0,0,3)\nspace origin: (0,0,0)\nendian: little\nencoding: raw\n\n"
    (tmp_path / "a.nrrd").write_bytes(text.encode() + values.tobytes("F"))
    image, header, _ = volumes.read_image([tmp_path / "a.nrrd"])
    np.testing.assert_array_equal(image, np.moveaxis(values, 0, -1)[::sign, ::sign])
    assert header.spacing == (1, 2, 3)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.mhd", "a.dcm"])
def test_a_truncated_file_is_named(tmp_path, name):
    scan = cut = tmp_path / name
    if name == "a.dcm":
        next(files.series(tmp_path / "series", VALUES).iterdir()).rename(scan)
    else:
        files.convert(files.save(tmp_path / "twin.nii", VALUES), scan)
        cut = scan.with_suffix(".raw") if name == "a.mhd" else scan
    cut.write_bytes(cut.read_bytes()[:-40])
    with pytest.raises(UsageError, match=f"{name} is truncated"):
        volumes.read_image([scan])


def test_the_file_of_voxels_counts_and_is_not_replaced_by_a_masks(tmp_path):
    scan = files.convert(files.save(tmp_path / "twin.nii", VALUES), tmp_path / "a.mhd")
    before = survey.digest([scan])
    (tmp_path / "a.raw").write_bytes((VALUES + 1).tobytes())
    assert survey.digest([scan]) != before
    with pytest.raises(UsageError, match=r"would replace .*a\.raw"):
        masks.write(tmp_path / "a.nhdr", LABELS, volumes.Header.read(scan), "test")


def test_a_mask_replaces_only_an_unedited_prediction_and_joins_its_scans_study(tmp_path):
    long, short = (volumes.Header.read(files.series(tmp_path / str(n), VALUES[..., :n])) for n in (5, 3))
    encoding = locale.getencoding()
    masks.write(mask := tmp_path / "mask", LABELS, long, "test")
    assert locale.getencoding() == encoding
    masks.write(mask, LABELS[..., :3], short, "test")
    np.testing.assert_array_equal(volumes.read_mask(mask, short), LABELS[..., :3])
    first = SimpleITK.ReadImage(mask / "0001.dcm")
    assert [first.GetMetaData(key).strip("\0 ") for key in ("0020|000d", "0020|0052")] == ["1.2.3", "1.2.3.9"]
    (mask / "0002.dcm").write_bytes(b"corrected")
    for taken in (mask, tmp_path / "5"):
        with pytest.raises(UsageError, match="would replace"):
            masks.write(taken, LABELS, long, "test")


def test_a_series_with_a_gap_or_a_stranger_is_refused(tmp_path):
    folder = files.series(tmp_path / "a", VALUES)
    (folder / "plan.dcm").write_bytes(bytes(128) + b"DICM" + b"1.2.840.10008.5.1.4.1.1.481.3")
    assert volumes.Header.read(folder).shape == files.SHAPE
    (folder / f"IM{np.random.default_rng(0).permutation(5)[2]}.dcm").unlink()
    with pytest.raises(UsageError, match="lie 2 mm apart, and most lie 1 mm apart"):
        volumes.Header.read(folder)
    with pytest.raises(UsageError, match="not slices of one DICOM series"):
        volumes.Header.read(files.series(folder, VALUES, uid="1.2.3.5", suffix=""))


def test_the_absent_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(UsageError, match=r"pip install 'expkit\[scans\]'"):
        volumes.Header.read(files.series(tmp_path, VALUES))


@pytest.mark.parametrize("place", ["", "CT", "study/1.2.{}"])
def test_dicom_is_found_in_subjects_tables_and_inputs_to_predict(tmp_path, place):
    for number in range(2):
        files.series(tmp_path / f"p{number}" / place.format(number), VALUES + number, suffix="")
        files.save(tmp_path / f"p{number}/mask.nii.gz", files.mask())
    series = [tmp_path / f"p{number}" / place.format(number) for number in range(2)]
    rows = [f"p{n},{folder.relative_to(tmp_path)},p{n}/mask.nii.gz" for n, folder in enumerate(series)]
    scans = facts(tmp_path)
    (table := tmp_path / "cases.csv").write_text("\n".join([f"case,{scans['channels'][0]},mask", *rows]))
    for path in (tmp_path, table):
        assert file_names(everything(path), 1) == [series[1].name, "mask.nii.gz"]
        assert {case.name: case.images for case in finder.to_predict(path, scans)} == {
            "p0": (series[0],),
            "p1": (series[1],),
        }
    for path in (series[0], tmp_path / "p0"):
        assert [case.images for case in finder.to_predict(path, scans)] == [(series[0],)]


def test_subjects_may_differ_in_format_and_what_is_left_out_is_named(tmp_path, caplog):
    files.subjects(tmp_path, ["a", "b"], ["T1", "mask"])
    for name in ("T1", "mask"):
        files.convert(tmp_path / f"a/{name}.nii.gz", tmp_path / f"c/{name}.nrrd")
    files.series(tmp_path / "a/original", VALUES)
    (tmp_path / "d").mkdir()
    for name in ("d/T1.mgz", "b/preview.png"):
        (tmp_path / name).touch()
    assert (everything(tmp_path).example_names(), facts(tmp_path)["channels"]) == (["a", "b", "c"], ["T1"])
    assert f"Leaving out 3 file(s) or folder(s): {tmp_path}/d, {tmp_path}/a/original, {tmp_path}/b/prev" in caplog.text


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
def test_nnunets_pictures_keep_their_values_and_masks_their_palettes_indices(tmp_path, suffix):
    colours, labels = np.uint8(files.image(shape=(6, 9, 3))), LABELS[:, :, 0].repeat(2, axis=1)[:, :9]
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / folder).mkdir()
    Image.fromarray(colours).save(scan := tmp_path / f"imagesTr/a_0000{suffix}")
    (mask := Image.fromarray(labels)).putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0, 0, 0, 200])
    mask.save(tmp_path / f"labelsTr/a{suffix}")
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "R", "1": "G", "2": "B"}}))
    scans = data.nifti(tmp_path, "all").info.facts["scans"]
    assert (scans["channels"], [value for value, _ in scans["structures"]]) == (["R", "G", "B"], [1, 2, 3])
    image, header, _ = volumes.read_image([scan])
    np.testing.assert_array_equal(np.rot90(image[:, :, 0]), colours)
    masks.write(out := tmp_path / f"a{suffix}", volumes.read_mask(tmp_path / f"labelsTr/a{suffix}", header), header, "")
    np.testing.assert_array_equal(Image.open(out), labels)
    assert [case.name for case in finder.to_predict(tmp_path / "imagesTr", scans)] == ["a"]
    with pytest.raises(UsageError, match="trained on 2D pictures"):
        finder.to_predict(files.save(tmp_path / "v.nii", VALUES), scans)
    with pytest.raises(UsageError, match="has colours"):
        volumes.read_mask(scan, header)
