import cv2
import pytest
from support.colour_bundles import write_segmenter
from support.colour_model import write_daemon_config
from support.processes import parse_json_lines, run_edge
from support.tiny_bundles import copy_bundle

from edge.bench.frames import write_bench_video
from edge.camera.recordings import read_recorded_frames
from edge.perception.motion import MotionEstimator
from edge.simulation.example import create_example_config

SECOND_CAMERA = """
[[cameras]]
name = "right"
source = "/dev/null"
view_length_m = 1.0
ahead_of_nozzles_m = 2.5
scene_moves = "left"
delay_s = 2
"""


def test_bench_times_the_daemon_and_its_second_stage(tmp_path):
    stage = write_segmenter(tmp_path / "stage", lesion_bias=99)
    copy_bundle(stage, tmp_path / "bundle", second_stage=stage)
    config = write_daemon_config(tmp_path, "absent.mp4", top='bundle = "bundle"')
    text = config.read_text() + SECOND_CAMERA
    config.write_text(text.replace("scene_moves", "resolution = [320, 200]\nscene_moves"))
    output = run_edge("bench", "--config", config, "--seconds", 2, "--json")
    [result] = parse_json_lines(output.stdout)
    assert 0 < result["daemon_p50_ms"] <= result["daemon_p99_ms"] < 2000  # delay_s is not in it
    assert result["daemon_frames"] > 18  # one camera gives 7.5 a second
    assert result["second_stage_p50_ms"] > 0
    assert 0 < result["daemon_cpu_ms_per_m"] < 1000 * cv2.getNumberOfCPUs() / 1.5
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("direction", ["left", "right", "up", "down"])
def test_bench_video_moves_as_the_camera_is_configured(tmp_path, direction):
    [camera] = create_example_config({"scene_moves": direction, "resolution": (320, 200)}).cameras
    frames = list(read_recorded_frames(write_bench_video(tmp_path, camera, 3.6, 0.25), 1))
    estimator = MotionEstimator(camera)
    motions = [estimator.estimate_motion(at_s, image_bgr) for at_s, image_bgr in frames]
    assert frames[0][1].shape == (200, 320, 3)
    assert [motion for motion in motions if motion] == ["forward"]
