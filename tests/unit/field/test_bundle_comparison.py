import cv2
import pytest
from support.class_evidence import create_verdict
from support.synthetic_logs import create_machine_config, generate_drive_entries, write_log
from support.tiny_bundles import CLASSIFIER, GREEN_BGR, copy_bundle, draw_frame

from edge.bundle.reader import open_bundle
from edge.control.commands import Command, SetPoint
from edge.control.events import FrameEvidence
from edge.field.bundle_comparison import (
    ReplayTrace,
    SectionComparison,
    compare_on_log,
    compare_traces,
)
from edge.field.entries import BundleSwap, FrameEntry
from edge.field.recorded import open_log

RATES_L_HA = {"unsure": 300, "disease": 400, "no_canopy": 0}


def create_trace(reason_by_second):
    """Create the trace of one section that drives at 2 m/s."""
    trace = ReplayTrace(disease_pct=1)
    for second, reason in reason_by_second.items():
        rate = RATES_L_HA[reason]
        section = SetPoint(name="top", on=rate > 0, rate_l_ha=rate, flow_l_min=1, reason=reason)
        fields = {"run": "a", "seq": second, "sent_ms": 1000 * second, "valid_ms": 1000}
        trace.add_command(Command(**fields, fallback="uniform", kmh=7.2, sections=[section]))
    return trace


@pytest.fixture
def traces():
    old = create_trace({0: "unsure", 2: "no_canopy", 4: "disease", 5: "unsure", 10: "unsure"})
    new = create_trace({0: "unsure", 1: "no_canopy", 3: "unsure", 6: "disease", 10: "unsure"})
    return old, new


def test_metres_equal_hand_computed_values(traces):
    assert compare_traces(*traces, ["top"]) == (
        20,
        14,
        [SectionComparison("top", 4, 4, 2, 2, 8, 8)],
    )


def test_metres_with_the_master_switch_off_are_not_counted(traces):
    distance_m, _, [section] = compare_traces(*traces, ["top"], [(7.5, False), (9, True)])
    assert distance_m == 17
    assert section.new_raised_m == 5


def write_log_with_verdicts(directory, bundle_path, extra_entries=()):
    """Write a drive whose video is healthy, and whose second stage found blight in every frame."""
    config = create_machine_config(crop="tomato")
    jpeg = cv2.imencode(".jpg", draw_frame(GREEN_BGR))[1].tobytes()
    video_name = "000001/video-1/000001.mjpeg"
    (directory / video_name).parent.mkdir(parents=True)
    (directory / video_name).write_bytes(jpeg)
    entries = []
    for at_s, entry in generate_drive_entries(config, 4, fps=5):
        entries.append((at_s, entry))
        if isinstance(entry, FrameEvidence) and entry.camera == "left":
            entries.append((at_s, FrameEntry(at_s, "left", at_s, video_name, 0, len(jpeg))))
            entries.append((at_s, create_verdict(at_s, at_s, area=0.2, blight=1)))
    entries += [(entry.at_s, entry) for entry in extra_entries]
    sha256 = open_bundle(bundle_path).sha256
    return write_log(directory / "000001.sqlite", config, entries, version=3, bundle_sha256=sha256)


def test_bundle_that_drove_keeps_its_logged_verdicts(tmp_path):
    two_stages = copy_bundle(CLASSIFIER, tmp_path / "old", second_stage=CLASSIFIER)
    with open_log(write_log_with_verdicts(tmp_path, two_stages)) as log:
        drive = compare_on_log(two_stages, CLASSIFIER, log)
    assert not drive.first_stages_only
    assert sum(section.old_raised_m for section in drive.sections) > 1
    assert sum(section.new_raised_m for section in drive.sections) == 0


@pytest.mark.parametrize("was_swapped", [False, True])
def test_second_stage_without_logged_verdicts_limits_both_to_first_stages(tmp_path, was_swapped):
    old = copy_bundle(CLASSIFIER, tmp_path / "old", second_stage=CLASSIFIER)
    new = (
        CLASSIFIER
        if was_swapped
        else copy_bundle(CLASSIFIER, tmp_path / "new", second_stage=CLASSIFIER)
    )
    swaps = [BundleSwap(4.0, "cd" * 32)] if was_swapped else []
    with open_log(write_log_with_verdicts(tmp_path, old, swaps)) as log:
        drive = compare_on_log(old, new, log)
    assert drive.first_stages_only
    assert drive.differing_m == 0
