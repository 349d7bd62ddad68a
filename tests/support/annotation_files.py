"""Write small annotated sets as labelling tools export them. Every image is 60×40 pixels."""

import json

import numpy as np
from PIL import Image

HEIGHT = 40
WIDTH = 60
LEAF_BOX = (10, 10, 50, 30)  # 800 pixels
LESION_BOX = (20, 10, 30, 30)  # 200 pixels


def create_expected_mask():
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[10:30, 10:50] = 1
    mask[10:30, 20:30] = 2
    return mask


def get_polygon(box):
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def write_image(path, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    default = np.full((HEIGHT, WIDTH, 3), 128, np.uint8)
    Image.fromarray(default if pixels is None else pixels).save(path)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def create_shape(label, box, shape_type="polygon"):
    points = np.reshape(box if shape_type == "rectangle" else get_polygon(box), (-1, 2))
    return {"label": label, "shape_type": shape_type, "points": points.tolist()}


def write_labelme(directory, shapes, stem="a"):
    write_image(directory / f"{stem}.jpg")
    document = {"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH}
    write_text(directory / f"{stem}.json", json.dumps(document))


def write_coco(path, file_names, shapes=None):
    """Give every image `shapes`, a list of a label and a COCO segmentation."""
    shapes = shapes or [("leaf", [get_polygon(LEAF_BOX)]), ("lesion", [get_polygon(LESION_BOX)])]
    labels = ["unused supercategory", *dict.fromkeys(label for label, _ in shapes)]
    document = {
        "categories": [{"id": index, "name": label} for index, label in enumerate(labels)],
        "images": [
            {"id": index, "file_name": name, "height": HEIGHT, "width": WIDTH}
            for index, name in enumerate(file_names)
        ],
        "annotations": [
            {"image_id": index, "category_id": labels.index(label), "segmentation": segmentation}
            for index in range(len(file_names))
            for label, segmentation in shapes
        ],
    }
    write_text(path, json.dumps(document))


def write_yolo_label(path):
    lines = [
        " ".join(map(str, [index, *np.divide(get_polygon(box), [WIDTH, HEIGHT] * 4)]))
        for index, box in ((0, LESION_BOX), (1, LEAF_BOX))
    ]
    write_text(path, "\r\n".join(lines))
