from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edge
from edge.arrays import compute_overlap_weights
from edge.errors import EdgeError
from edge.imaging.quality import detect_image_fault
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import Head
from edge.perception.bands import check_bundle_compatibility
from edge.perception.classification import classify
from edge.perception.segmentation.scale import GBT, HORSFALL_BARRATT
from edge.simulation.example import create_example_config


@pytest.fixture(scope="module")
def grape():
    return edge.load("grape-nano")


@pytest.fixture(scope="module")
def tomato():
    """Its features are taken as the logits, so that a test can set them."""
    head = Head(
        np.array(1.0), np.array(0.6), np.eye(11, dtype=np.float32), np.zeros(11, np.float32)
    )
    return replace(edge.load("tomato-nano"), head=head)


def create_tomato_outputs(model, leaf=1.0, **probabilities):
    class_probabilities = np.array(
        [probabilities.get(name, 1e-6) for name in model.manifest.classes], np.float32
    )
    return {
        "mask": np.full((12, 20, 1), leaf, np.float32),
        "features": np.tile(np.log(class_probabilities), (12, 20, 1)),
    }


@pytest.mark.parametrize(
    ("severity_pct", "grade"),
    [(0, 0), (0.1, 1), (5, 1), (5.1, 3), (25, 3), (50, 5), (75, 7), (76, 9)],
)
def test_grades_follow_the_standard(severity_pct, grade):
    assert GBT.grade(severity_pct) == grade


@pytest.mark.parametrize(
    ("severity_pct", "grade"), [(0, 0), (3, 1), (12.1, 4), (98, 10), (100, 11)]
)
def test_horsfall_barratt_has_twelve_classes(severity_pct, grade):
    assert HORSFALL_BARRATT.grade(severity_pct) == grade


def test_frame_gives_each_class_its_foliage_fraction(tomato):
    grids = create_tomato_outputs(tomato, healthy=0.95, leaf_mold=0.05)
    diseased = create_tomato_outputs(tomato, leaf_mold=0.6, late_blight=0.39)
    uncertain = create_tomato_outputs(tomato, leaf_mold=0.5, healthy=0.5)
    grids["features"][:3] = diseased["features"][:3]
    grids["features"][3:6] = uncertain["features"][:3]
    summary = classify.summarize_cells(tomato, *classify.classify_cells(tomato, grids))
    assert (summary.shares, summary.severity_pct) == ({"healthy": 0.5, "leaf_mold": 0.25}, 25)


def test_diagnosis_is_ok_unsure_or_no_leaf(tomato):
    findings = [
        classify.classify_leaf(
            tomato,
            create_tomato_outputs(tomato, leaf, late_blight=probability, healthy=1 - probability),
        ).finding
        for leaf, probability in ((1, 0.9), (1, 0.55), (0.1, 0.9))
    ]
    assert [(finding.status, finding.label, finding.confidence) for finding in findings] == [
        ("ok", "late_blight", 0.9),
        ("unsure", "late_blight", 0.55),
        ("no_leaf", None, None),
    ]


def test_incompatible_bundle_is_refused(grape, tomato):
    with pytest.raises(EdgeError, match="is for grape, but crop is 'tomato'"):
        check_bundle_compatibility(grape, create_example_config(crop="tomato"))
    with pytest.raises(EdgeError, match="names blight, but the bundle knows"):
        check_bundle_compatibility(
            tomato, create_example_config(crop="tomato", product={"treats": ["blight"]})
        )


@pytest.mark.parametrize(
    ("degrade_image", "fault"),
    [
        (lambda image: image, None),
        (lambda image: image // 4, None),
        (lambda image: image // 20, "dark"),
        (lambda image: image // 20 + 243, "blinded"),
        (lambda image: image // 40 + np.uint8([60, 80, 100]), "covered"),
        (lambda image: cv2.GaussianBlur(image, (0, 0), 6), "blurred"),
        (lambda image: cv2.GaussianBlur(image, (0, 0), 25), "blurred"),
        (lambda image: np.ascontiguousarray(image[..., [1, 1, 1]]), "grey"),
    ],
)
def test_image_fault_is_detected_and_low_light_is_not(row, degrade_image, fault):
    detected = detect_image_fault(degrade_image(row.render_view(0)[0]))
    assert detected.startswith(fault) if fault else detected is None


def test_downscaling_a_large_photo_averages_its_pixels():
    stripes = np.zeros((3000, 4000, 3), np.uint8)
    stripes[:, ::2] = 200
    assert np.ptp(resize_antialiased(stripes, (320, 320))) <= 1


@given(st.floats(0, 0.9), st.floats(0.01, 0.5), st.integers(1, 200))
def test_overlap_weights_average_over_the_span(start, length, count):
    end = min(start + length, 1)
    middles = (np.arange(count) + 0.5) / count
    [weights] = compute_overlap_weights([start], [end], count)
    assert weights.sum() == pytest.approx(1, abs=1e-5)
    assert weights @ middles == pytest.approx((start + end) / 2, abs=0.51 / count)
