"""The view checks, given a mask that finds all foliage however it looks."""

import cv2
import numpy as np
import pytest

from edge.perception.view_monitor import ViewMonitor
from edge.synthetic.corruptions import corrupt_image


def inspect_views(views):
    monitor = ViewMonitor("left")
    return [
        monitor.inspect_frame(0.15 * index, image, (mask > 0).astype(np.float32), has_gap=True)
        for index, (image, mask) in enumerate(views)
    ]


@pytest.mark.parametrize(
    ("name", "strength", "expected"),
    [
        ("infrared", 0.8, "discoloured"),
        ("autumn", 1, "discoloured"),
        ("mist", 0.4, "washed_out"),
        ("motion_blur", 0.2, None),
        ("sunset", 1, None),
        ("warm_light", 1, None),
        ("copper_residue", 0.7, None),
    ],
)
def test_appearance_fault_is_named(row, name, strength, expected):
    image, mask = row.render_view(0)
    [report] = inspect_views([(corrupt_image(name, image, strength), mask)])
    assert report.appearance_fault == expected


def test_long_exposure_is_blurred(row):
    image, mask = row.render_view(0)
    assert inspect_views([(cv2.blur(image, (91, 1)), mask)])[0].appearance_fault == "blurred"


def test_mildewed_foliage_has_no_appearance_fault(row):
    assert inspect_views([row.render_view(3.3)])[0].appearance_fault is None


def test_driving_through_gap_has_no_scene_cut_and_no_missed_foliage(row):
    reports = inspect_views([row.render_view(0.2 * index) for index in range(17)])
    assert not any(report.is_scene_cut for report in reports)
    assert max(report.unrecognised.mean() for report in reports[1:]) < 0.03


def test_foliage_missing_from_mask_is_found_by_parallax(row):
    first, second, (image, mask) = (row.render_view(0.15 * index) for index in range(3))
    views = [first, (second[0], second[1] * (np.arange(384) < 120)[:, None]), (image, 0 * mask)]
    assert inspect_views(views)[-1].unrecognised[30:60, :80].mean() > 0.5


def test_change_of_frame_orientation_restarts_the_checks(row):
    image, mask = row.render_view(0)
    reports = inspect_views([(image, mask)] * 2 + [(image.swapaxes(0, 1), mask.T)] * 2)
    assert reports[-1].unrecognised.shape == (128, 80)
