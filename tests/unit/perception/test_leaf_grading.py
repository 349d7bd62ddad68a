from unittest.mock import ANY

import cv2
import numpy as np
import pytest
from skimage.feature import graycomatrix, graycoprops
from sklearn.cluster import KMeans
from support.synthetic_leaves import PAPER, draw_striped_leaf

import edge
from edge.imaging.reader import read_image
from edge.perception.segmentation import regions


@pytest.mark.parametrize(
    ("photo", "status", "severity_pct", "grade", "count"),
    [
        (draw_striped_leaf(0), "ok", 0, 0, 0),
        (draw_striped_leaf(0.2), "ok", 20, 3, 1),
        (draw_striped_leaf(0.2, other=0.3), "unsure", 20, 3, ANY),
    ],
)
def test_severity_is_lesion_area_over_leaf_area_even_if_unsure(
    stub_model, photo, status, severity_pct, grade, count
):
    [result] = edge.grade(photo, bundle=stub_model)
    assert (result.status, result.grade, result.lesion_count) == (status, grade, count)
    assert result.severity_pct == pytest.approx(severity_pct, abs=1)


def test_image_without_a_leaf_has_no_figures(stub_model):
    [result] = edge.grade(
        np.ascontiguousarray(draw_striped_leaf(0)[..., [1, 0, 2]]),
        bundle=stub_model,
        channel_order="bgr",
    )
    assert (result.status, result.severity_pct, result.grade) == ("no_leaf", None, None)


def test_sheet_overlay_tints_the_lesions_of_each_leaf(stub_model, tmp_path):
    tiles = [draw_striped_leaf(fraction) for fraction in (0.1, 0.6, 0.0, 0.3)]
    tiles[1] = np.roll(tiles[1], -40, axis=0)
    sheet = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
    cv2.putText(sheet, "plot 7", (300, 420), cv2.FONT_HERSHEY_SIMPLEX, 2, (20, 20, 20), 6)
    (tmp_path / "in").mkdir()
    cv2.imwrite(str(tmp_path / "in/sheet.png"), sheet)
    results = list(edge.grade(tmp_path / "in", bundle=stub_model, overlay=tmp_path / "out"))
    assert [leaf.leaf for leaf in results] == [1, 2, 3, 4]
    assert [leaf.severity_pct for leaf in results] == pytest.approx([10, 60, 0, 30], abs=1)
    overlay_bgr = read_image(tmp_path / "out/sheet.png.overlay.jpg").astype(int)
    assert overlay_bgr[130, 600, 0] > 130 > overlay_bgr[600, 200, 0]  # magenta on lesions alone
    assert overlay_bgr[780, 400] == pytest.approx(PAPER, abs=4)


def test_texture_features_match_scikit_image():
    image = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    image = cv2.blur(image, (3, 1))
    labels = np.zeros((60, 80), np.uint8)
    labels[:, 50:] = 1
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[:, :50] // 16
    matrix = graycomatrix(grey, [1], np.arange(4) * np.pi / 4, 16, symmetric=True, normed=True)
    expected = np.vstack(
        [graycoprops(matrix, name) for name in ("ASM", "contrast", "entropy", "homogeneity")]
    )
    actual = regions.compute_texture_features(image, labels)[0]
    assert actual == pytest.approx(
        [*expected.mean(axis=1), *expected.var(axis=1)], rel=1e-3, abs=1e-7
    )


def test_histogram_clustering_matches_the_inertia_of_kmeans(row):
    image = np.ascontiguousarray(row.render_view(3.2)[0][:200, :200])
    result = regions.split_leaf(image, np.ones((8, 8), np.float32))
    hsv, lab, ycc = (
        cv2.cvtColor(image, code)
        for code in (cv2.COLOR_BGR2HSV, cv2.COLOR_BGR2Lab, cv2.COLOR_BGR2YCrCb)
    )
    pixels = np.dstack([hsv[..., 1], lab[..., 1], ycc[..., 1:]]).reshape(-1, 4).astype(float)
    inertia = ((pixels - result.centres[result.labels.ravel()]) ** 2).sum()
    assert inertia < 1.25 * KMeans(10, random_state=0).fit(pixels).inertia_
    assert result.area_fractions == pytest.approx(np.bincount(result.labels.ravel()) / len(pixels))
