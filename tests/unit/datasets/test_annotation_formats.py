import base64
import json
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from support.annotation_files import (
    HEIGHT,
    LEAF_BOX,
    LESION_BOX,
    WIDTH,
    create_expected_mask,
    create_shape,
    get_polygon,
    write_coco,
    write_image,
    write_labelme,
    write_text,
    write_yolo_label,
)

from edge.datasets import indexing
from edge.errors import EdgeError

LEAF = create_shape("leaf", LEAF_BOX)
LESION = create_shape("lesion", LESION_BOX)
JSON_VALUES = st.recursive(
    st.none()
    | st.integers(-3, 2400)
    | st.floats()
    | st.sampled_from(["leaf", "mask", "circle", "0o3", "X1", "o"]),
    lambda inner: st.lists(inner, max_size=7) | st.fixed_dictionaries({"counts": inner}),
)


def read_only_mask(source):
    [image] = indexing.list_masked_images(source)
    return image.read_mask()


@pytest.mark.parametrize("shape_type", ["polygon", "rectangle", "oriented_rectangle"])
def test_labelme_shapes_have_their_geometric_area(tmp_path, shape_type):
    write_labelme(tmp_path, [LEAF, create_shape("lesion", LESION_BOX, shape_type)])
    assert np.array_equal(read_only_mask(tmp_path), create_expected_mask())


def test_labelme_circle_has_its_geometric_area(tmp_path):
    circle = {"label": "leaf", "shape_type": "circle", "points": [[30.3, 20.2], [30.3, 32.2]]}
    write_labelme(tmp_path, [circle])
    assert read_only_mask(tmp_path).sum() == pytest.approx(np.pi * 12**2, rel=0.02)


def test_labelme_mask_patch_is_clipped_to_the_image(tmp_path):
    patch = base64.b64encode(cv2.imencode(".png", np.ones((10, 10), np.uint8))[1]).decode()
    shape = {"label": "leaf", "shape_type": "mask", "points": [[-4, 35], [5, 44]], "mask": patch}
    write_labelme(tmp_path, [shape])
    assert read_only_mask(tmp_path).sum() == 6 * 5


def test_labelme_background_drawn_first_is_covered_by_later_shapes(tmp_path):
    write_labelme(tmp_path, [create_shape("background", (0, 0, WIDTH, HEIGHT)), LEAF, LESION])
    assert np.array_equal(read_only_mask(tmp_path), create_expected_mask())


def test_labelme_background_drawn_last_cuts_a_hole(tmp_path):
    write_labelme(tmp_path, [LEAF, create_shape("_background_", (40, 15, 45, 20))])
    assert read_only_mask(tmp_path).sum() == 800 - 25


def test_leaf_drawn_after_its_lesions_keeps_them(tmp_path):
    write_labelme(tmp_path, [LESION, LEAF])
    assert np.array_equal(read_only_mask(tmp_path), create_expected_mask())


@pytest.mark.parametrize("shapes", [[LESION], [LESION, create_shape("leaf", (45, 0, 60, 9))]])
def test_lesions_without_a_leaf_outline_are_refused(tmp_path, shapes):
    write_labelme(tmp_path, shapes)
    with pytest.raises(EdgeError, match=r"a\.json: has lesions with no leaf outline"):
        read_only_mask(tmp_path)


def test_wholly_diseased_leaf_is_accepted(tmp_path):
    write_labelme(tmp_path, [LEAF, create_shape("lesion", LEAF_BOX)])
    assert np.bincount(read_only_mask(tmp_path).ravel()).tolist() == [1600, 0, 800]


@pytest.mark.parametrize("label", ["leaf blight", "leaf rust", "unhealthy", "diseased_leaf"])
def test_unknown_label_is_named_with_the_file_that_maps_it(tmp_path, label):
    write_labelme(tmp_path, [LEAF, create_shape(label, LESION_BOX)])
    with pytest.raises(EdgeError, match=rf'unknown label "{label}".*label-map\.toml'):
        indexing.list_masked_images(tmp_path)


def test_label_map_above_a_split_defines_labels(tmp_path):
    shapes = [create_shape("diseased", LEAF_BOX), create_shape("Leaf Blight 2", LESION_BOX)]
    write_labelme(tmp_path / "test", shapes)
    write_text(tmp_path / "label-map.toml", 'leaf = ["diseased"]\nlesion = ["leaf blight"]')
    assert np.array_equal(read_only_mask(tmp_path / "test"), create_expected_mask())


@pytest.mark.parametrize(
    ("label", "expected"),
    [("Downy mildew", 2), ("leaf_spot", 2), ("lesion12", 2), ("other_symptom", 1), ("ignore", 255)],
)
def test_standard_labels_need_no_map(tmp_path, label, expected):
    write_labelme(tmp_path, [LEAF, create_shape(label, LESION_BOX)])
    [image] = indexing.list_masked_images(tmp_path)
    assert image.read_index_mask()[20, 25] == expected


def test_image_without_shapes_is_skipped_in_a_severity_set(tmp_path, caplog):
    write_labelme(tmp_path, [LEAF, LESION], "a")
    write_labelme(tmp_path, [], "b")
    assert [image.path.name for image in indexing.list_masked_images(tmp_path)] == ["a.jpg"]
    assert "b.jpg" in caplog.text


@pytest.mark.parametrize(
    "segmentation",
    [
        [get_polygon((5, 5, 30, 30)), get_polygon((20, 10, 50, 35))],
        [[10.2, 10.7, 17.9, 11.1, 15.5, 16.4]],
        {"size": [HEIGHT, WIDTH], "counts": [45, 10, 30, 12, 2303]},
        {"size": [HEIGHT, WIDTH], "counts": "]1:n02QW2"},
    ],
    ids=["overlapping parts", "small polygon", "runs", "compressed runs"],
)
def test_coco_mask_equals_that_of_the_coco_api(tmp_path, segmentation):
    write_image(tmp_path / "a.jpg")
    write_coco(tmp_path / "set.json", ["a.jpg"], [("leaf", segmentation)])
    document = json.loads((tmp_path / "set.json").read_text())
    reference = COCO()
    reference.imgs = {0: document["images"][0]}
    expected = reference.annToMask(document["annotations"][0])
    assert expected.any()
    assert np.array_equal(read_only_mask(tmp_path), expected)


@pytest.mark.parametrize(
    "file_name",
    [
        r"..\..\media\upload\2\leaf 1.jpg",
        r"C:\Users\me\Leaf 1.JPG",
        "/data/local-files/?d=leaf%201.jpg",
        "https://bucket.example/x/leaf%201.jpg?signature=a/b",
        "upload/3/leaf 1.jpg",
    ],
)
def test_coco_path_from_another_computer_is_found_by_name(tmp_path, file_name):
    write_image(tmp_path / "images/leaf 1.jpg")
    write_coco(tmp_path / "result.json", [file_name])
    [image] = indexing.list_masked_images(tmp_path)
    assert image.path == tmp_path / "images/leaf 1.jpg"


def test_two_coco_paths_that_fit_one_image_are_refused(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    write_coco(tmp_path / "result.json", ["/monday/a.jpg", "/tuesday/a.jpg"])
    with pytest.raises(EdgeError, match="two entries"):
        indexing.list_masked_images(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "names: ['lesion', 'leaf']"),
        ("data.yaml", "names:\n  1: leaf\n  0: lesion"),
        ("classes.txt", "lesion\nleaf\n"),
        ("label-map.toml", "leaf = [1]\nlesion = [0]"),
    ],
)
def test_yolo_segmentation_is_read(tmp_path, name, text):
    write_image(tmp_path / "images/a.jpg")
    write_yolo_label(tmp_path / "labels/a.txt")
    write_text(tmp_path / name, text)
    assert np.array_equal(read_only_mask(tmp_path), create_expected_mask())


def test_yolo_boxes_are_named_as_the_cause(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    write_text(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.2")
    write_text(tmp_path / "classes.txt", "leaf")
    with pytest.raises(EdgeError, match="holds boxes, not outlines"):
        read_only_mask(tmp_path)


@given(JSON_VALUES, JSON_VALUES, st.booleans())
def test_any_json_gives_a_mask_or_edge_error(tmp_path, geometry, shape_type, is_coco):
    write_labelme(tmp_path, [{"label": "leaf", "points": geometry, "shape_type": shape_type}])
    if is_coco:
        write_coco(tmp_path / "a.json", ["a"], [("leaf", geometry)])
    with suppress(EdgeError):
        assert read_only_mask(tmp_path).shape == (HEIGHT, WIDTH)
