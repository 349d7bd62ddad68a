import numpy as np
import pytest

from edge_calibration.model.temperature import fit_temperature


def test_least_accurate_set_decides_the_temperature():
    logits = np.tile([2 * np.log(4), 0], (100, 1))
    sets = [(logits, (np.arange(100) >= correct_count).astype(int)) for correct_count in (100, 80)]
    assert fit_temperature(sets) == pytest.approx(2, rel=0.03)
