import stat

import pytest
from support.processes import run_edge

from edge.config import read_config


@pytest.mark.parametrize("source", ["rtsp://user:s3cret@camera/1", "http://camera/v?pwd=s3cret"])
def test_config_with_a_stream_url_is_private(tmp_path, source):
    result = run_edge("init", "--source", source, cwd=tmp_path, umask=0o022)
    path = tmp_path / "sprayer.toml"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert read_config(path).cameras[0].source == source
    assert "s3cret" not in result.stdout + result.stderr


def test_config_without_a_url_is_readable_by_the_service_user(tmp_path):
    run_edge("init", cwd=tmp_path, umask=0o022)
    assert stat.S_IMODE((tmp_path / "sprayer.toml").stat().st_mode) == 0o644


@pytest.mark.parametrize("prefix", ["rtsp:/", "rtsp//", "rtsp:", ""])
def test_mistyped_url_is_rejected_without_its_password(tmp_path, prefix):
    result = run_edge("init", "--source", f"{prefix}user:s3cret@camera/1", cwd=tmp_path)
    assert result.returncode == 1
    assert list(tmp_path.iterdir()) == []
    assert "rtsp://USER" in result.stderr
    assert "s3cret" not in result.stdout + result.stderr
