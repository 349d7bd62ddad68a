import logging
import shutil

import pytest
from support.processes import write_config
from support.tiny_bundles import CLASSIFIER, SEGMENTER, copy_bundle
from support.video_logs import write_video_log

from edge.bundle import installation
from edge.bundle.reader import open_bundle
from edge.config import read_config
from edge.daemon import deployment
from edge.daemon.deployment import deploy_bundle, roll_back_bundle
from edge.errors import EdgeError
from edge.inference.model import find_bundle

# At this threshold, the colour rule finds the drawn mildew and few false lesions.
THRESHOLDS = {"disease_pct": 5, "symptom_floor": 0.29, "lesion_full": 0.9}
ALL_DISEASED = {"lesion_channels": {"foliage": "downy_mildew"}}
NO_DISEASE = {"lesion_channels": {"other_symptom": "downy_mildew"}}
NO_FOLIAGE = {"outputs": {"mask": ["other_symptom", "subject_leaf", "lesion", "foliage"]}}


def write_segmenter(path, **changes):
    return copy_bundle(SEGMENTER, path, **{"thresholds": THRESHOLDS, **changes})


def get_configured_sha256(config_path):
    config = read_config(config_path)
    return find_bundle(config.bundle, config.crop).sha256


@pytest.fixture(params=["current.zip"])
def config_path(request, tmp_path):
    write_segmenter(tmp_path / request.param)
    return write_config(tmp_path, "drive.avi", top=f'bundle = "{request.param}"')


@pytest.fixture
def drive_log(tmp_path, row):
    return write_video_log(tmp_path / "logs", row)


@pytest.mark.parametrize("config_path", ["current", "current.zip"], indirect=True)
def test_rollbacks_undo_deployments_in_reverse_order(config_path, tmp_path):
    hashes = [get_configured_sha256(config_path)]
    for name in ("first.zip", "second"):
        deploy_bundle(write_segmenter(tmp_path / name), config_path)
        hashes.append(open_bundle(tmp_path / name).sha256)
    for expected_sha256 in reversed(hashes[1:]):
        assert get_configured_sha256(config_path) == expected_sha256
        roll_back_bundle(config_path)
    assert get_configured_sha256(config_path) == hashes[0]
    with pytest.raises(EdgeError, match="no bundle to go back to"):
        roll_back_bundle(config_path)
    assert {open_bundle(path).sha256 for path in tmp_path.glob("*.history/*")} == set(hashes[1:])


def test_config_without_a_bundle_deploys_beside_it_and_rolls_back_to_the_starter(tmp_path):
    config_path = write_config(tmp_path, "drive.avi")
    starter_sha256 = get_configured_sha256(config_path)
    result = deploy_bundle(write_segmenter(tmp_path / "new"), config_path, force=True)
    assert result.path == tmp_path / "sprayer.bundle.zip"
    assert get_configured_sha256(config_path) == open_bundle(tmp_path / "new").sha256
    roll_back_bundle(config_path)
    assert get_configured_sha256(config_path) == starter_sha256


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (ALL_DISEASED, "calls diseased 100% of a drawn healthy row, and 100% of 40 frames"),
        (NO_FOLIAGE, "on 40 frames of 000001.sqlite it would leave dry"),
        (NO_DISEASE, "finds no disease on a drawn mildewed row"),
        (
            {"lesion_channels": {"lesion": "rust"}, "default_treats": ["rust"]},
            "treats downy_mildew by default, and the new bundle treats none",
        ),
    ],
)
def test_worse_bundle_is_deployed_only_with_force(config_path, drive_log, changes, message):
    path = write_segmenter(config_path.parent / "new", **changes)
    original_sha256 = get_configured_sha256(config_path)
    with pytest.raises(EdgeError, match=message):
        deploy_bundle(path, config_path)
    assert get_configured_sha256(config_path) == original_sha256
    deploy_bundle(path, config_path, force=True)
    assert get_configured_sha256(config_path) == open_bundle(path).sha256


def test_deploy_compares_on_the_newest_readable_log(config_path, drive_log, caplog):
    caplog.set_level(logging.INFO, "edge")
    drive_log.with_name("000002.sqlite").write_bytes(b"damaged" * 1000)
    deploy_bundle(write_segmenter(config_path.parent / "new"), config_path)
    assert "On 40 frames of 000001.sqlite, current to new" in caplog.text


def test_named_log_without_images_is_an_error(config_path, tmp_path):
    with pytest.raises(EdgeError, match="not a field log with video or photos"):
        deploy_bundle(write_segmenter(tmp_path / "new"), config_path, tmp_path / "absent.sqlite")


def test_slow_bundle_is_refused(config_path, tmp_path, monkeypatch):
    monkeypatch.setattr(deployment, "DETECTION_TIME_S", 1e-9)
    with pytest.raises(EdgeError, match="s a frame"):
        deploy_bundle(write_segmenter(tmp_path / "new"), config_path)


def test_force_never_deploys_a_bundle_for_another_crop(config_path):
    with pytest.raises(EdgeError, match="is for tomato, but crop is 'grape'"):
        deploy_bundle(CLASSIFIER, config_path, force=True)


def test_force_never_deploys_a_graph_that_cannot_load(config_path, tmp_path):
    path = copy_bundle(SEGMENTER, tmp_path / "new", {"fp32.onnx": b"not a graph"})
    with pytest.raises(EdgeError, match="cannot load the graph"):
        deploy_bundle(path, config_path, force=True)


def test_deploying_the_current_bundle_keeps_the_rollback_target(config_path, tmp_path):
    original_sha256 = get_configured_sha256(config_path)
    for _ in range(2):
        deploy_bundle(shutil.copy(SEGMENTER, tmp_path / "new.zip"), config_path, force=True)
    roll_back_bundle(config_path)
    assert get_configured_sha256(config_path) == original_sha256


def test_config_that_names_a_starter_is_refused(tmp_path):
    config_path = write_config(tmp_path, "drive.avi", top='bundle = "grape-nano"')
    with pytest.raises(EdgeError, match="names the starter grape-nano"):
        deploy_bundle(SEGMENTER, config_path, force=True)


def test_rollback_replaces_a_damaged_bundle(config_path, tmp_path):
    original_sha256 = get_configured_sha256(config_path)
    deploy_bundle(write_segmenter(tmp_path / "new"), config_path)
    (tmp_path / "current.zip").write_bytes(b"damaged")
    roll_back_bundle(config_path)
    assert get_configured_sha256(config_path) == original_sha256


@pytest.mark.parametrize("config_path", ["current"], indirect=True)
def test_deploy_keeps_a_users_files_in_the_bundle_directory(config_path, tmp_path):
    (tmp_path / "current" / "notes.txt").write_text("north block")
    deploy_bundle(write_segmenter(tmp_path / "new"), config_path)
    assert (tmp_path / "current" / "notes.txt").read_text() == "north block"


@pytest.mark.parametrize("config_path", ["current"], indirect=True)
def test_interrupted_deploy_leaves_the_current_bundle(config_path, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(installation, "_swap_paths", raise_interrupt)
    original_sha256 = get_configured_sha256(config_path)
    with pytest.raises(KeyboardInterrupt):
        deploy_bundle(write_segmenter(tmp_path / "new"), config_path)
    assert get_configured_sha256(config_path) == original_sha256


@pytest.mark.parametrize("config_path", ["current", "current.zip"], indirect=True)
def test_rollback_restores_both_stages(config_path, tmp_path):
    second_stage = write_segmenter(tmp_path / "second")
    deploy_bundle(write_segmenter(tmp_path / "two", second_stage=second_stage), config_path)
    deploy_bundle(write_segmenter(tmp_path / "one"), config_path)
    roll_back_bundle(config_path)
    installed = open_bundle(read_config(config_path).bundle)
    assert installed.second_stage.sha256 == open_bundle(second_stage).sha256


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (ALL_DISEASED, "second stage calls diseased 100%"),
        (NO_DISEASE, "second stage finds no disease"),
        ({"files": {"fp32.onnx": b"not a graph"}}, "cannot load the graph"),
    ],
)
def test_faulty_second_stage_is_refused(config_path, tmp_path, changes, message):
    second_stage = write_segmenter(tmp_path / "second", **changes)
    with pytest.raises(EdgeError, match=message):
        deploy_bundle(write_segmenter(tmp_path / "new", second_stage=second_stage), config_path)
