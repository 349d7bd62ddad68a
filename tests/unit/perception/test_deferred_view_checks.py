"""Which frames wait for their own view checks, and what the others are told."""

import numpy as np
import pytest
from support.colour_model import load_colour_model

from edge.imaging.transforms import resize_antialiased
from edge.perception.pipeline import EvidenceExtractor
from edge.perception.view_monitor import ViewMonitor, ViewReport
from edge.simulation.example import create_example_config

FOLIAGE_BGR = np.full((192, 320, 3), (30, 130, 50), np.uint8)
GAP_BGR = resize_antialiased(np.uint8([[(30, 130, 50), (235, 215, 190)]]), (192, 320))


@pytest.fixture
def extract_readings(monkeypatch):
    """Return a function that extracts `images`, of which the monitor flags those at given times."""

    def extract(images, step_s=0.125, fault_times_s=(), cut_times_s=(), runs_checks=False):
        def inspect_frame(_monitor, captured_s, *_):
            fault = "blurred" if captured_s in fault_times_s else None
            return ViewReport(fault, captured_s in cut_times_s, np.ones((4, 4), np.float32), None)

        monkeypatch.setattr(ViewMonitor, "inspect_frame", inspect_frame)
        config = create_example_config()
        extractor = EvidenceExtractor(load_colour_model(), config, config.cameras[0])
        readings = []
        for index, image_bgr in enumerate(images):
            readings.append(extractor.process_frame(index * step_s, image_bgr))
            if runs_checks:
                extractor.run_deferred_checks()
        return readings

    return extract


@pytest.mark.parametrize("runs_checks", [False, True])
@pytest.mark.parametrize(
    ("second_bgr", "step_s", "expected_index"),
    [(FOLIAGE_BGR, 0.125, 2), (GAP_BGR, 0.125, 1), (FOLIAGE_BGR, 0.5, 1)],
    ids=["foliage", "gap", "after a pause"],
)
def test_scene_cut_is_reported_once_and_never_late_for_a_gap(
    extract_readings, second_bgr, step_s, expected_index, runs_checks
):
    images = [FOLIAGE_BGR, second_bgr, GAP_BGR, GAP_BGR]
    readings = extract_readings(images, step_s, cut_times_s=[step_s], runs_checks=runs_checks)
    assert np.flatnonzero([reading.is_scene_cut for reading in readings]).tolist() == [
        expected_index
    ]


def test_intermittent_fault_is_missed_only_at_its_onset(extract_readings):
    readings = extract_readings([FOLIAGE_BGR] * 7, fault_times_s=[0.125, 0.375, 0.625])
    assert np.flatnonzero([any(reading.view_faults) for reading in readings]).tolist() == [3, 5]
