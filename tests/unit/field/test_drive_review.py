from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support.mask_labels import accept_proposal
from support.processes import run_edge
from support.synthetic_leaves import segment_by_colour
from support.synthetic_logs import create_machine_config, generate_drive_entries, write_log
from support.tiny_bundles import SEGMENTER, copy_bundle
from support.video_logs import ALERT_S, FLAG_S, write_video_log

from edge.control.events import SpeedReading
from edge.datasets.label_files import list_label_files
from edge.errors import EdgeError
from edge.field.drive_timeline import DriveTimeline
from edge.field.frame_proposals import FrameSet, propose_frames
from edge.field.recorded import open_log
from edge.inference.backend import BlockingBackend


def read_timeline(log_path):
    with open_log(log_path) as log:
        return DriveTimeline(log)


@pytest.fixture(scope="module")
def log_path(tmp_path_factory, row):
    return write_video_log(tmp_path_factory.mktemp("log"), row)


@pytest.fixture(scope="module")
def timeline(log_path):
    return read_timeline(log_path)


def test_disease_mark_is_where_the_camera_saw_it(timeline):
    marks = {mark.kind: mark for mark in timeline.marks}
    # The disease's middle, at 9 m, is in view when the nozzles are at 7 m.
    assert marks["disease"].at_s == pytest.approx(7 / 1.5, abs=0.2)
    assert marks["disease"].description == "Disease: top"
    assert (marks["alert"].at_s, marks["flag"].at_s) == (ALERT_S, FLAG_S)


def test_view_gets_the_rate_that_the_nozzles_apply_later(timeline):
    top, bottom = timeline.config.sections
    assert timeline.get_change(top, 7 / 1.5).reason == "clean"
    assert timeline.get_change_for_view(top, 7 / 1.5).reason == "disease"
    assert timeline.get_change_for_view(bottom, 7 / 1.5)[1:] == ("clean", 200)
    assert timeline.get_change_for_view(top, timeline.duration_s - 0.5) is None


@pytest.mark.parametrize(
    ("at_s", "step", "expected_s"),
    [(1.05, 0, 1.0), (1.15, 0, 1.2), (1.0, 1, 1.2), (1.0, -1, 0.8), (1.1, -1, 1.0), (0, -1, None)],
)
def test_find_image_steps_by_capture_time(timeline, at_s, step, expected_s):
    image = timeline.find_image("left", at_s, step)
    assert (image and image.captured_s) == expected_s


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_log_of_an_earlier_release_has_a_timeline(release):
    fixtures = Path(__file__).parents[2] / "fixtures"
    timeline = read_timeline(fixtures / release / "drive/logs/000001.sqlite")
    assert timeline.get_distance_m(timeline.duration_s) > 1
    for changes in timeline.changes.values():
        assert "no_canopy" in {change.reason for change in changes}


def test_run_at_a_fixed_speed_has_distances_without_readings(tmp_path):
    config = create_machine_config(speed={"source": "fixed", "kmh": 5.4})
    entries = [
        pair
        for pair in generate_drive_entries(config, 12.0)
        if not isinstance(pair[1], SpeedReading)
    ]
    timeline = read_timeline(write_log(tmp_path / "000001.sqlite", config, entries))
    [mark] = [mark for mark in timeline.marks if mark.kind == "disease"]
    assert timeline.get_distance_m(10.0) == pytest.approx(15.0)
    assert mark.at_s == pytest.approx(11 / 1.5, abs=0.2)


def test_truncated_video_keeps_its_complete_frames(tmp_path, row):
    log_path = write_video_log(tmp_path, row)
    tenth = read_timeline(log_path).images[9]
    tenth.path.write_bytes(tenth.path.read_bytes()[: tenth.offset + 100])
    images = read_timeline(log_path).images
    assert [image.photo_reason for image in images] == [None] * 9 + ["flag"]
    assert all(image.read_image().shape == (180, 320, 3) for image in images)


def test_proposals_start_with_flags_and_never_overlap(timeline, stub_model):
    proposals = propose_frames(timeline.compute_view_positions(), stub_model, None, 6, set())
    assert next(iter(proposals.values())) == "flagged"
    distances_m = sorted(timeline.get_distance_m(image.captured_s) for image in proposals)
    assert len(distances_m) == 6
    assert min(far - near for near, far in pairwise(distances_m)) >= 1.0


def test_proposals_avoid_the_views_in_the_set(timeline, stub_model):
    first = propose_frames(timeline.compute_view_positions(), stub_model, None, 3, set())
    second = propose_frames(
        timeline.compute_view_positions(), stub_model, None, 3, {image.name for image in first}
    )
    gaps_s = [abs(new.captured_s - old.captured_s) for new in second for old in first]
    assert len(second) == 3
    assert min(gaps_s) * 1.5 >= 1.0


def test_disagreement_proposes_a_frame_with_the_missed_symptom(timeline, stub_model):
    def miss_lesions(images):
        return {"mask": segment_by_colour(images)["mask"] * np.float32([1, 1, 0, 1])}

    no_lesion_model = replace(stub_model, network=lambda _: BlockingBackend(miss_lesions))
    proposals = propose_frames(
        timeline.compute_view_positions(), no_lesion_model, stub_model, 4, set()
    )
    image = next(image for image, reason in proposals.items() if reason == "disagreement")
    assert image.captured_s * 1.5 % 3.5 > 2.0  # the drawn row has mildew from 3 m


def test_frame_that_was_labelled_is_not_removed(timeline, stub_model, tmp_path):
    frame_set = FrameSet(tmp_path, stub_model)
    first, second = timeline.images[:2]
    for image in (first, second):
        frame_set.add_image(image)
    accept_proposal(stub_model, tmp_path / f"{first.name}.jpg")
    frame_set.remove_image(second)
    with pytest.raises(EdgeError, match="may be labelled"):
        frame_set.remove_image(first)
    assert frame_set.list_names() == {first.name}


@pytest.fixture
def two_stage_path(tmp_path):
    """A first stage that finds no disease, and a second that does."""
    no_disease = {"lesion_channels": {"other_symptom": "downy_mildew"}}
    return copy_bundle(SEGMENTER, tmp_path / "bundle", second_stage=SEGMENTER, **no_disease)


def test_select_writes_a_logs_frames_with_canopy_drafts(log_path, two_stage_path, tmp_path):
    process = run_edge("select", log_path, "--count", 2, "--bundle", two_stage_path, cwd=tmp_path)
    assert ".jpg: disagreement" in process.stdout
    assert "frames has 2 frames. Next: edge label frames" in process.stdout
    headers = [header for _, _, header in list_label_files(tmp_path / "frames")]
    assert [(header.kind, header.status) for header in headers] == [("canopy", "draft")] * 2


def test_select_spreads_a_videos_frames_and_adds_no_frame_twice(row, two_stage_path, tmp_path):
    row.write_video(tmp_path / "drive.avi", speed_m_s=0.3, fps=3)
    options = ("--count", 2, "--out", "set", "--bundle", two_stage_path)
    for _ in range(2):
        run_edge("select", "drive.avi", *options, cwd=tmp_path, check=True)
    times_ms = sorted(int(path.stem.removeprefix("drive_")) for path in tmp_path.glob("set/*.jpg"))
    assert len(times_ms) == 4
    assert min(later - earlier for earlier, later in pairwise(times_ms)) >= 1000
