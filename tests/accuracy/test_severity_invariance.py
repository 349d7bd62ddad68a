import cv2
import numpy as np

import edge
from edge.imaging.reader import read_image


def test_severity_is_stable_under_rotation_mirroring_scale_and_exposure(shared_data):
    model = edge.load()
    shifts = []
    for path in sorted((shared_data / "downy_severity/val/images").iterdir())[::2]:
        photo = read_image(path)
        half = cv2.resize(photo, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        views = (photo, np.rot90(photo), photo[:, ::-1], half, np.uint8(photo * 0.5 ** (1 / 2.2)))
        first, *others = (
            next(edge.grade(np.ascontiguousarray(view), bundle=model)).severity_pct
            for view in views
        )
        shifts.append(np.abs(np.subtract(others, first)))
    assert np.max(shifts, axis=0)[:2].max() < 1
    assert np.mean(shifts, axis=0).max() < 2
