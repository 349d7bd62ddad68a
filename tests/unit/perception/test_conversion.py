import cv2
import numpy as np
import pytest
from PIL import ExifTags
from PIL import Image as Pillow
from pycocotools.coco import COCO
from support.mask_labels import create_box_mask, write_label
from support.processes import run_edge
from support.synthetic_leaves import draw_striped_leaf

import edge
from edge.datasets import indexing
from edge.errors import EdgeError
from edge.perception.segmentation.conversion import convert_set

FORMATS = ("coco", "labelme", "yolo", "masks")
SIZE = (60, 90)
LEAF = create_box_mask(SIZE, 5, 55, 10, 90) & ~create_box_mask(SIZE, 40, 45, 20, 30)
LESION = create_box_mask(SIZE, 10, 30, 20, 50) & ~create_box_mask(SIZE, 15, 20, 25, 30)
OTHER_SYMPTOM = create_box_mask(SIZE, 30, 36, 40, 60)
IGNORED = create_box_mask(SIZE, 0, 60, 80, 90)
EXPECTED_INDEX_MASK = np.where(IGNORED, 255, 1 * LEAF + LESION)


def write_labelled_image(path, exif_orientation=1):
    exif = Pillow.Exif()
    exif[ExifTags.Base.Orientation] = exif_orientation
    stored_size = SIZE if exif_orientation == 1 else SIZE[::-1]
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(list(path.name.encode())).integers(256, size=(*stored_size, 3))
    Pillow.fromarray(pixels.astype(np.uint8)).save(path, exif=exif)
    masks = {
        "subject_leaf": LEAF,
        "foliage": create_box_mask(SIZE, 0, 4, 0, 30),
        "lesion": LESION,
        "other_symptom": OTHER_SYMPTOM,
        "ignore": IGNORED,
    }
    return write_label(path, masks)


@pytest.mark.parametrize("output_format", FORMATS)
def test_converted_labels_are_read_back_unchanged(tmp_path, output_format):
    write_labelled_image(tmp_path / "set/a.png")
    write_labelled_image(tmp_path / "set/a.jpg", exif_orientation=6)
    write_labelled_image(tmp_path / "set/row 2/é.v1.tif")
    convert_set(tmp_path / "set", output_format, tmp_path / "out")
    images = indexing.list_masked_images(tmp_path / "out")
    assert sorted(image.path.name for image in images) == ["a.jpg", "a_2.png", "row 2_é.v1.png"]
    for image in images:
        assert np.array_equal(image.read_index_mask(), EXPECTED_INDEX_MASK)
        assert Pillow.open(image.path).size == SIZE[::-1]


def test_splits_survive_conversion_through_every_format(tmp_path):
    write_labelled_image(tmp_path / "set/train/a.png")
    write_labelled_image(tmp_path / "set/test/b.png")
    source = tmp_path / "set"
    for output_format in FORMATS:
        convert_set(source, output_format, tmp_path / output_format)
        source = tmp_path / output_format
    for split, name in (("train", "a.png"), ("test", "b.png")):
        [image] = indexing.list_masked_images(indexing.find_splits(source)[split])
        assert image.path.name == name
        assert np.array_equal(image.read_index_mask(), EXPECTED_INDEX_MASK)


def test_pycocotools_reads_each_class_with_its_area_and_box(tmp_path):
    write_labelled_image(tmp_path / "set/a.png")
    convert_set(tmp_path / "set", "coco", tmp_path / "out")
    coco = COCO(tmp_path / "out/annotations/instances_default.json")
    expected_masks = {
        "subject_leaf": LEAF & ~IGNORED,
        "other_symptom": OTHER_SYMPTOM,
        "lesion": LESION,
        "ignore": IGNORED,
    }
    for annotation in coco.anns.values():
        expected = expected_masks.pop(coco.cats[annotation["category_id"]]["name"])
        assert np.array_equal(coco.annToMask(annotation), expected)
        assert annotation["area"] == expected.sum()
        assert tuple(annotation["bbox"]) == cv2.boundingRect(expected.astype(np.uint8))
    assert not expected_masks


def test_predictions_have_the_models_severity(tmp_path, stub_model):
    (tmp_path / "set").mkdir()
    cv2.imwrite(str(tmp_path / "set/a.png"), draw_striped_leaf(0.3))
    (tmp_path / "set/b.jpg").write_text("no image")
    result = convert_set(tmp_path / "set", "yolo", tmp_path / "out", stub_model)
    [image] = indexing.list_masked_images(tmp_path / "out")
    mask = image.read_index_mask()
    [grade] = edge.grade(tmp_path / "set/a.png", bundle=stub_model)
    assert 100 * (mask == 2).sum() / (mask > 0).sum() == pytest.approx(grade.severity_pct, abs=0.2)
    assert ["b.jpg" in error for error in result.errors] == [True]


@pytest.mark.parametrize(("output", "message"), [("used", "exists already"), ("set/o", "inside")])
def test_unsafe_output_directory_is_refused(tmp_path, output, message):
    write_labelled_image(tmp_path / "set/a.png")
    write_labelled_image(tmp_path / "used/a.png")
    with pytest.raises(EdgeError, match=message):
        convert_set(tmp_path / "set", "coco", tmp_path / output)


def test_command_writes_labels_and_reports_a_damaged_one(tmp_path):
    write_labelled_image(tmp_path / "set/a.png")
    write_labelled_image(tmp_path / "set/b.png").write_text("{")
    process = run_edge("convert", "set", "--to", "masks", "--out", "out", cwd=tmp_path)
    assert process.stdout == "Wrote the labels for 1 images to out.\n"
    assert "b.png.json: damaged label file" in process.stderr
