import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import write_config

from edge.config import read_config
from edge.errors import EdgeError

PRODUCT_TABLE = "[product]\ndose_per_ha = 3\nmin_dose_per_ha = {}\nmax_dose_per_ha = {}\n[rates]"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("lag_s = 0.05", "lag = 0.05", "unknown key sections[0].lag"),
        ("version = 1", "", "version is missing"),
        ("version = 1", "version = 2", "version: Input should be 1"),
        ("max_l_ha = 400", "max_l_ha = 150", "rates.max_l_ha (150) is below rates.base_l_ha (300)"),
        ("clean_l_ha = 200", "clean_l_ha = 350", "(350) is above rates.base_l_ha (300)"),
        ("base_l_ha = 300", "base_l_ha = nan", "rates.base_l_ha"),
        ("[0.5, 1.0]", "[0.4, 1.0]", "'top' [0.0, 0.5] and 'bottom' [0.4, 1.0] overlap"),
        ("share = 0.25", "share = 0.6", "shares sum to 1.2"),
        ("share = 0.25", "", "one of share and width_m"),
        ("nozzles_m = 2.0", "nozzles_m = 0.3", "too close to the nozzles for 5.4 km/h"),
        ("[rates]", '[machine]\nkind = "regulator"\n[rates]', "with a lag of 1.5 s"),
        ('camera = "left"', 'camera = "right"', "names the camera 'right'"),
        ('"bottom"', '"top"', "two sections are named 'top'"),
        ('"rig"', '"rig/#"', "'rig/#' must be"),
        ("kmh = 5.4", "", "needs kmh"),
        ("kmh = 5.4", "kmh = 5,4", "not valid TOML"),
        (
            "[rates]",
            PRODUCT_TABLE.format(2.5, 4),
            "200 L/ha gives 2 L/ha of the product, below the label's 2.5",
        ),
        (
            "[rates]",
            PRODUCT_TABLE.format(2, 3.5),
            "400 L/ha gives 4 L/ha of the product, above the label's 3.5",
        ),
    ],
)
def test_invalid_config_error_names_the_values(tmp_path, old, new, cause):
    path = write_config(tmp_path, "drive.mp4")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(EdgeError, match=re.escape(cause)) as error:
        read_config(path)
    assert "\n" not in str(error.value)


def test_doses_at_the_label_limits_are_allowed(tmp_path):
    path = write_config(tmp_path, "drive.mp4")
    path.write_text(path.read_text().replace("[rates]", PRODUCT_TABLE.format(2, 4)))
    assert read_config(path).product.dose_per_ha == 3


def test_password_in_the_url_is_refused_without_being_repeated(tmp_path):
    with pytest.raises(EdgeError, match="password_file") as error:
        read_config(write_config(tmp_path, "a.mp4", "mqtt://daemon:hunter2@127.0.0.1"))
    assert "hunter2" not in str(error.value)


def test_windows_config_reads_the_same_with_relative_paths(tmp_path):
    path = write_config(tmp_path, "drive.mp4")
    clean = read_config(path)
    path.write_text(path.read_text().replace("grape", "Grape").replace("fixed", "FIXED"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_config(path) == clean
    assert clean.cameras[0].source == str(tmp_path / "drive.mp4")
    assert clean.log_dir == tmp_path / "logs"


@pytest.mark.parametrize(
    ("source", "url", "parts", "expected_reason"),
    [
        ("a.mp4", "mqtt://localhost", {}, None),
        ("a.mp4", None, {"rates": ""}, "no [rates]"),
        ("/dev/video0", None, {}, "measured speed"),
        ("/dev/video0", None, {"speed": 'source = "mqtt"'}, None),
        ("a.mp4", "mqtt://broker.invalid", {}, "loopback"),
        ("a.mp4", "mqtt://broker.invalid", {"top": "bench_test = true"}, None),
    ],
)
def test_simulated_inputs_make_the_daemon_observe_only(
    tmp_path, source, url, parts, expected_reason
):
    reason = read_config(write_config(tmp_path, source, url, **parts)).observe_only_reason
    assert expected_reason in reason if expected_reason else reason is None


@given(st.integers(0, 30), st.sampled_from(["0", "-1", "inf", "1e300", '""', "[]", "{}", "true"]))
def test_any_value_gives_a_config_or_an_error_with_its_path(tmp_path, line, value):
    path = write_config(tmp_path, "drive.mp4", "mqtt://127.0.0.1:1883")
    lines = path.read_text().splitlines()
    lines[line] = f"{lines[line].split('=')[0]}= {value}"
    path.write_text("\n".join(lines))
    try:
        assert read_config(path).version == 1
    except EdgeError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize(
    "source",
    [
        "rtsp:/admin:hunter2@cam/x",
        "rtsp//admin:hunter2@cam",
        " rtsp://admin:hunter2@cam",
        "admin:hunter2@cam/x",
        "admin:hunter2@rtsp://cam",
        "http:/cam/video?password=hunter2",
    ],
)
def test_mistyped_source_url_is_refused_without_being_repeated(tmp_path, source):
    with pytest.raises(EdgeError, match="nor a valid URL") as error:
        read_config(write_config(tmp_path, source))
    assert "hunter2" not in str(error.value)


def test_existing_file_may_resemble_credentials(tmp_path):
    (tmp_path / "12:30@north.mp4").touch()
    [camera] = read_config(write_config(tmp_path, "12:30@north.mp4")).cameras
    assert camera.source == str(tmp_path / "12:30@north.mp4")


def test_crop_is_free_text_and_thresholds_default_to_the_bundle(tmp_path):
    path = write_config(tmp_path, "a.mp4", crop=" Apple", top="control = { max_rate_pct = 40 }")
    config = read_config(path).apply_rate_thresholds({"disease_pct": 7, "max_rate_pct": 30})
    assert (config.crop, config.disease_pct, config.max_rate_pct) == ("apple", 7, 40)
