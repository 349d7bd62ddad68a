import pytest
from support.colour_model import write_daemon_config
from support.processes import (
    compute_longest_gap_ms,
    parse_json_lines,
    run_edge,
    start_daemon,
    subscribe_to_feed,
    wait_until,
    write_config,
)
from support.tiny_bundles import SEGMENTER, copy_bundle

from edge.bundle.reader import open_bundle


def run_doctor(config_path):
    process = run_edge("doctor", "--config", config_path, "--json")
    return process.returncode, {line["check"]: line for line in parse_json_lines(process.stdout)}


def test_daemon_follows_deploy_and_rollback_without_a_gap(tmp_path, mosquitto, long_video):
    top = "inference = { second_stage = false }"
    config_path = write_config(tmp_path, long_video, mosquitto.url, top=top)
    new_bundle = open_bundle(copy_bundle("grape-nano", tmp_path / "site"))
    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config_path):
        wait_until(lambda: get_messages("health") and get_messages("observation/left"))
        starter_sha256 = get_messages("health")[-1]["bundle_sha256"]
        process = run_edge("deploy", new_bundle.path, "--config", config_path)
        assert f"is now site ({new_bundle.sha256[:12]})" in process.stdout, process.stderr
        wait_until(lambda: get_messages("health")[-1]["bundle_sha256"] == new_bundle.sha256)
        run_edge("rollback", "--config", config_path)
        wait_until(lambda: get_messages("health")[-1]["bundle_sha256"] == starter_sha256)
    assert compute_longest_gap_ms(get_messages) < 300


@pytest.mark.parametrize(
    ("channel", "expected_status"), [("foliage", "failed"), ("other_symptom", "ok")]
)
def test_doctor_fails_only_a_bundle_that_calls_all_foliage_diseased(
    tmp_path, long_video, channel, expected_status
):
    lesion_channels = {channel: "downy_mildew"}
    second = copy_bundle(SEGMENTER, tmp_path / "second", lesion_channels=lesion_channels)
    copy_bundle(SEGMENTER, tmp_path / "b", second_stage=second, lesion_channels=lesion_channels)
    exit_code, checks = run_doctor(write_config(tmp_path, long_video, top='bundle = "b"'))
    assert checks["bundle behaviour"]["status"] == expected_status
    assert checks["second stage"]["status"] == expected_status
    assert "camera left's view" in checks["bundle behaviour"]["found"]
    assert exit_code == (expected_status == "failed")


def test_doctor_reports_unknown_treats_as_a_config_error(tmp_path, long_video):
    product = '[product]\ntreats = ["downy_mildwe"]'
    _, checks = run_doctor(write_daemon_config(tmp_path, long_video, rates=product))
    [failure] = [check for check in checks.values() if check["status"] == "failed"]
    assert "names downy_mildwe, but the bundle knows downy_mildew" in failure["found"]
    assert failure["fix"].startswith("correct `treats`")


def test_doctor_names_an_unreadable_field_boundary(tmp_path, long_video):
    (tmp_path / "block.geojson").write_text("not JSON")
    field = '[field]\nboundary = "block.geojson"'
    speed = f'source = "nmea"\naddress = "{tmp_path}/absent"'
    _, checks = run_doctor(write_daemon_config(tmp_path, long_video, rates=field, speed=speed))
    assert checks["field"]["status"] == "failed"
    assert "block.geojson" in checks["field"]["found"]
