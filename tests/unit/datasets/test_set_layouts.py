import numpy as np
import pytest
from PIL import Image
from support.annotation_files import (
    create_expected_mask,
    write_coco,
    write_image,
    write_text,
    write_yolo_label,
)
from support.mask_labels import write_label

from edge.datasets import indexing
from edge.errors import EdgeError

MASK = create_expected_mask()
COLOURS_RGB = np.array([(0, 0, 0), (61, 245, 61), (250, 50, 83)], np.uint8)
CVAT_LABEL_MAP = """# label:color_rgb:parts:actions
background:0,0,0::
lesion:250,50,83::
leaf:61,245,61::
unused label:1,2,3::
"""


def list_split_images(root):
    splits = indexing.find_splits(root)
    assert all(indexing.has_masks(path) and not indexing.is_table(path) for path in splits.values())
    images = {split: indexing.list_masked_images(path) for split, path in splits.items()}
    assert all(
        np.array_equal(image.read_mask(), MASK) for items in images.values() for image in items
    )
    return {
        split: [image.path.relative_to(root).as_posix() for image in items]
        for split, items in images.items()
    }


def read_only_mask(source):
    [image] = indexing.list_masked_images(source)
    return image.read_mask()


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "val2017"])
def test_validation_directory_is_found_under_its_common_names(tmp_path, name):
    for directory in ("Training", name, "valerian"):
        (tmp_path / directory).mkdir()
    assert indexing.find_splits(tmp_path) == {
        "train": tmp_path / "Training",
        "val": tmp_path / name,
    }


def test_two_directories_for_one_split_are_refused(tmp_path):
    for name in ("val", "valid"):
        (tmp_path / name).mkdir()
    with pytest.raises(EdgeError, match="both the val split"):
        indexing.find_splits(tmp_path)


def test_coco_subsets_are_splits_even_with_equal_file_names(tmp_path):
    for subset in ("default", "Test"):
        write_image(tmp_path / f"images/{subset}/frame.jpg")
        write_coco(tmp_path / f"annotations/instances_{subset}.json", ["frame.jpg"])
    assert list_split_images(tmp_path) == {
        "train": ["images/default/frame.jpg"],
        "test": ["images/Test/frame.jpg"],
    }


def test_coco_files_beside_split_directories_are_splits(tmp_path):
    for subset in ("train2017", "val2017"):
        write_image(tmp_path / subset / f"{subset}.jpg")
        write_coco(tmp_path / f"annotations/instances_{subset}.json", [f"{subset}.jpg"])
    assert list_split_images(tmp_path)["val"] == ["val2017/val2017.jpg"]


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "{kind}/{split}"])
def test_yolo_splits_are_found_in_both_layouts(tmp_path, pattern):
    write_text(tmp_path / "data.yaml", "names: [lesion, leaf]")
    for split in ("train", "valid"):
        write_image(tmp_path / pattern.format(split=split, kind="images") / "a.jpg")
        write_yolo_label(tmp_path / pattern.format(split=split, kind="labels") / "a.txt")
    expected = pattern.format(split="valid", kind="images") + "/a.jpg"
    assert list_split_images(tmp_path)["val"] == [expected]


def test_cvat_mask_export_is_read_by_subset(tmp_path):
    write_text(tmp_path / "labelmap.txt", CVAT_LABEL_MAP)
    for subset, name in (("Train", "day 1/a"), ("Test", "day 2/a")):
        write_text(tmp_path / f"ImageSets/Segmentation/{subset}.txt", f"{name}\n")
        write_image(tmp_path / f"JPEGImages/{name}.jpg")
        write_image(tmp_path / f"SegmentationClass/{name}.png", COLOURS_RGB[MASK])
    assert list_split_images(tmp_path) == {
        "train": ["JPEGImages/day 1/a.jpg"],
        "test": ["JPEGImages/day 2/a.jpg"],
    }


def test_cvat_export_without_images_names_the_cause(tmp_path):
    write_image(tmp_path / "SegmentationClass/a.png", COLOURS_RGB[MASK])
    with pytest.raises(EdgeError, match="export the set with its images"):
        indexing.list_masked_images(tmp_path)


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("1.jpg", "1_mask.png"),
        ("images/1.jpg", "masks/1_mask.png"),
        ("Images/1.jpg", "Masks/mask_1.png"),
        ("images/1.jpg", "masks/1.jpg.png"),
        ("images/1.jpg", "labels/1.png"),
    ],
)
def test_mask_is_matched_to_its_image(tmp_path, image_name, mask_name):
    write_image(tmp_path / image_name)
    write_image(tmp_path / mask_name, MASK)
    assert indexing.list_images(tmp_path) == [tmp_path / image_name]
    assert np.array_equal(read_only_mask(tmp_path), MASK)


@pytest.mark.parametrize(
    ("pixels", "legend_name", "legend"),
    [
        (np.dstack([MASK] * 3), "notes.txt", ""),
        (COLOURS_RGB[MASK], "labelmap.txt", CVAT_LABEL_MAP),
        (COLOURS_RGB[MASK], "label-map.toml", 'leaf = ["#3DF53D"]\nlesion = ["#fa3253"]'),
        (np.uint8([0, 128, 255])[MASK], "label-map.toml", "leaf = [128]\nlesion = [255]"),
        (
            np.uint8([0, 2, 1])[MASK],
            "masks/../_classes.csv",
            "Pixel Value, Class\n0, background\n1, lesion\n2, leaf\n",
        ),
    ],
)
def test_mask_values_follow_the_legend(tmp_path, pixels, legend_name, legend):
    write_image(tmp_path / "images/a.jpg")
    write_image(tmp_path / "masks/a.png", pixels)
    write_text(tmp_path / legend_name, legend)
    assert np.array_equal(read_only_mask(tmp_path), MASK)


def test_palette_mask_without_a_legend_is_read_by_index(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    mask = Image.fromarray(MASK)
    mask.putpalette(COLOURS_RGB.tobytes())
    mask.save(tmp_path / "images/a_mask.png")
    assert np.array_equal(read_only_mask(tmp_path / "images"), MASK)


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.zeros((4, 4), np.uint8), "4×4 pixels"),
        (MASK.T.copy(), "EXIF rotation"),
        (np.uint8(MASK > 0) * 255, 'unknown label "255"'),
        (COLOURS_RGB[MASK], 'unknown label "#3df53d", "#fa3253"'),
        (np.uint8(MASK == 2) * 2, "no leaf outline"),
    ],
)
def test_unusable_mask_names_the_cause(tmp_path, pixels, cause):
    write_image(tmp_path / "images/a.jpg")
    write_image(tmp_path / "masks/a.png", pixels)
    with pytest.raises(EdgeError, match=cause):
        read_only_mask(tmp_path)


def test_image_without_a_mask_is_named(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    (tmp_path / "masks").mkdir()
    with pytest.raises(EdgeError, match=r"no mask for a\.jpg"):
        indexing.list_masked_images(tmp_path)


def test_labels_of_the_mask_editor_are_a_set(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_label(tmp_path / "a.jpg", {"foliage": MASK > 0, "lesion": MASK == 2}, kind="canopy")
    [image] = indexing.list_masked_images(tmp_path)
    assert image.kind == "canopy"
    assert np.array_equal(image.read_mask(), MASK)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("annotations.xml", "CVAT's XML"),
        ("Annotations/a.xml", "VOC boxes"),
        ("JPEGImages/a.txt", "no SegmentationClass"),
        ("images/a.txt", "no masks/"),
        ("blight/a.txt", "blight: this class has no photos"),
    ],
)
def test_unsupported_layout_is_not_taken_for_classes(tmp_path, name, cause):
    write_text(tmp_path / name, "")
    with pytest.raises(EdgeError, match=cause):
        indexing.list_class_images(tmp_path)


def test_class_table_spells_each_class_one_way(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / name).touch()
    write_text(tmp_path / "labels.csv", "Image,Class\na.jpg,Late blight\nB.JPG,late_blight\n")
    images = indexing.list_class_images(tmp_path / "labels.csv")
    assert [image.label for image in images] == ["Late blight"] * 2


def test_class_table_error_counts_the_bad_rows_after_the_first_twenty(tmp_path):
    rows = "".join(f"{index}.jpg,x\n" for index in range(500))
    write_text(tmp_path / "labels.csv", f"file,label\n{rows}")
    with pytest.raises(EdgeError, match=r"no photo '19\.jpg', and 480 more$"):
        indexing.list_class_images(tmp_path / "labels.csv")


def test_class_table_error_lists_every_bad_row(tmp_path):
    (tmp_path / "a.jpg").touch()
    write_text(tmp_path / "labels.csv", "file,label\na.jpg,x\na.jpg,y\nc.jpg,x\nother/a.jpg,x\n")
    with pytest.raises(EdgeError, match=r"listed twice.*no photo 'c\.jpg'.*no photo 'other/a"):
        indexing.list_class_images(tmp_path / "labels.csv")
