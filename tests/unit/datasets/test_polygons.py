import cv2
import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import nothing
from pycocotools import mask as coco_mask

from edge.datasets.polygons import trace_polygons


def rasterize_polygons(polygons, size):
    mask = np.zeros(size, bool)
    for polygon in polygons:
        [rle] = coco_mask.frPyObjects([polygon.ravel().tolist()], *size)
        mask |= coco_mask.decode(rle) > 0
    return mask


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=14), fill=nothing()))
def test_pycocotools_draws_exactly_the_traced_mask(mask):
    assert np.array_equal(rasterize_polygons(trace_polygons(mask), mask.shape), mask)


def test_region_with_many_holes_and_islands_is_exact():
    noise = np.random.default_rng(0).random((200, 300)).astype(np.float32)
    mask = cv2.GaussianBlur(noise, (0, 0), 1.5) > 0.48
    polygons = trace_polygons(mask)
    assert np.array_equal(rasterize_polygons(polygons, mask.shape), mask)
    assert sum(cv2.contourArea(polygon.astype(np.int32)) for polygon in polygons) == mask.sum()


def test_tolerance_removes_vertices_and_keeps_small_regions():
    mask = cv2.circle(np.zeros((300, 300), np.uint8), (150, 150), 120, 1, cv2.FILLED) > 0
    mask[2, 2] = True
    polygons = trace_polygons(mask, tolerance_px=1.5)
    simplified = rasterize_polygons(polygons, mask.shape)
    assert sum(map(len, polygons)) < 80
    assert simplified[2, 2]
    assert (simplified != mask).sum() < 0.02 * mask.sum()
