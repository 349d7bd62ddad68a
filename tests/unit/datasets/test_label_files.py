import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, PngImagePlugin
from PIL import Image as Pillow
from support.mask_labels import create_box_mask, write_label

from edge.datasets.label_files import find_label_path, list_labelled_images
from edge.datasets.label_format import LabelFileError, read_label
from edge.imaging.reader import read_image

SIZE = (48, 64)
LEAF = create_box_mask(SIZE, 8, 32, 16, 56)
LESION = create_box_mask(SIZE, 8, 16, 16, 32)
MASKS = {"subject_leaf": LEAF, "lesion": LESION}


def write_image(path, seed=0, **save_options):
    """Write noise in which only the lesion's pixels are bright."""
    pixels = np.random.default_rng(seed).integers(0, 40, (*SIZE, 3), dtype=np.uint8)
    pixels[LESION] = 255
    Pillow.fromarray(pixels).save(path, **save_options)
    return path


def create_exif(orientation):
    exif = Pillow.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def test_leaf_label_marks_symptoms_as_labelled_inside_the_leaf_only(tmp_path):
    write_label(write_image(tmp_path / "a.png"), MASKS)
    [image] = list_labelled_images(tmp_path)
    result = image.read_masks()
    assert np.array_equal(result.masks["lesion"], LESION)
    assert np.array_equal(result.labelled["lesion"], LEAF)
    assert np.array_equal(result.labelled["foliage"], LEAF)
    assert result.labelled["subject_leaf"].all()
    assert not result.labelled["other_symptom"].any()


def test_ignored_pixels_are_unlabelled_in_every_channel(tmp_path):
    ignored = create_box_mask(SIZE, 0, 48, 0, 24)
    masks = {"foliage": LEAF, "lesion": LESION, "ignore": ignored}
    write_label(write_image(tmp_path / "a.png"), masks, kind="canopy")
    result = list_labelled_images(tmp_path)[0].read_masks()
    assert np.array_equal(result.labelled["lesion"], ~ignored)
    assert np.array_equal(result.to_index_mask(), np.where(ignored, 255, 1 * LEAF + LESION))


def test_only_finished_labels_are_listed(tmp_path):
    (tmp_path / "row").mkdir()
    for seed, status in enumerate(("draft", "done", "set_aside")):
        write_label(write_image(tmp_path / f"row/{status}.png", seed), MASKS, status=status)
    assert [image.image_path.name for image in list_labelled_images(tmp_path)] == ["done.png"]


def test_labels_follow_images_that_swap_names(tmp_path):
    first_path = write_image(tmp_path / "a.png")
    second_path = write_image(tmp_path / "b.png", 1)
    first_label = write_label(first_path, MASKS)
    second_label = write_label(second_path, MASKS)
    first_path.rename(tmp_path / "c.png")
    second_path.rename(first_path)
    (tmp_path / "c.png").rename(second_path)
    assert find_label_path(first_path) == second_label
    assert find_label_path(second_path) == first_label


def test_label_survives_renaming_with_new_metadata(tmp_path):
    label_path = write_label(write_image(tmp_path / "a.png"), MASKS)
    (tmp_path / "a.png").unlink()
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", "plot 4")
    assert find_label_path(write_image(tmp_path / "b.png", pnginfo=text)) == label_path


@pytest.mark.parametrize("old_orientation", [1, 6, 7])
@pytest.mark.parametrize("new_orientation", range(1, 9))
def test_mask_follows_a_changed_exif_orientation(tmp_path, old_orientation, new_orientation):
    image_path = write_image(tmp_path / "a.jpg", exif=create_exif(old_orientation))
    write_label(image_path, {"subject_leaf": read_image(image_path)[..., 1] > 128})
    write_image(image_path, exif=create_exif(new_orientation))
    leaf = list_labelled_images(tmp_path)[0].read_masks().masks["subject_leaf"]
    assert np.array_equal(leaf, read_image(image_path)[..., 1] > 128)


def test_label_of_replaced_image_is_unused_and_reported(tmp_path, caplog):
    write_label(write_image(tmp_path / "a.png"), MASKS)
    assert find_label_path(write_image(tmp_path / "a.png", seed=1)) is None
    assert "a.png.json is unused" in caplog.text


def test_damaged_label_is_skipped_and_reported(tmp_path, caplog):
    write_label(write_image(tmp_path / "a.png"), MASKS).write_text("{")
    write_label(write_image(tmp_path / "b.png", 1), MASKS)
    assert [image.image_path.name for image in list_labelled_images(tmp_path)] == ["b.png"]
    assert "a.png.json: damaged label file" in caplog.text


def test_newer_format_version_asks_for_an_upgrade(tmp_path):
    (tmp_path / "a.json").write_text('{"version": 3}')
    with pytest.raises(LabelFileError, match="version 3 is newer than 2; upgrade edge"):
        read_label(tmp_path / "a.json", 1)


@given(
    key=st.sampled_from(["version", "kind", "image", "model_figures", "mask_png"]),
    value=st.none() | st.text() | st.floats(3) | st.lists(st.integers(), min_size=1),
)
def test_invalid_value_raises_label_file_error(tmp_path, key, value):
    label_path = write_label(write_image(tmp_path / "a.png"), MASKS)
    label_path.write_text(json.dumps(json.loads(label_path.read_text()) | {key: value}))
    with pytest.raises(LabelFileError):
        read_label(label_path, 1)
