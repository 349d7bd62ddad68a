"""Run systemd/install.sh in imitations of JetPack. These tests download packages."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

import cv2
import pytest
from support.jetpack import JETPACK_6, JETPACK_7, create_jetpack_root, run_command
from support.processes import require_program

from edge.config import read_config

CLONE = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    not os.environ.get("EDGE_TEST_INSTALLER"), reason="needs PyPI; set EDGE_TEST_INSTALLER=1"
)


def get_environment(root):
    path = f"{root}/usr/bin:{os.environ['PATH']}"
    # pip stores this value as its `compile` setting, so 0 skips byte-compiling.
    return os.environ | {"DESTDIR": str(root), "PATH": path, "PIP_NO_COMPILE": "0"}


def make_wheelhouse(directory, jetpack):
    """Run make-wheelhouse.sh for this machine's architecture, and return its output directory."""
    script = (CLONE / "systemd/make-wheelhouse.sh").read_text()
    script = script.replace("architecture=aarch64", f"architecture={platform.machine()}")
    wheelhouse = directory / "wheelhouse"
    run_command("bash", "-c", script, CLONE / "systemd/script", jetpack.version, wheelhouse)
    return wheelhouse


def assert_installation_works(root, row):
    script = "import cv2, numpy; print(cv2.__file__, numpy.__version__)"
    opencv_path, numpy_version = run_command(root / "opt/edge/bin/python", "-c", script).split()
    assert Path(opencv_path).is_relative_to(root / "usr")
    assert numpy_version == "1.26.4"
    assert read_config(root / "etc/edge/sprayer.toml").log_dir == Path("/var/lib/edge/logs")
    assert {path.name for path in (root / "etc/systemd/system").iterdir()} == {
        "edge.service",
        "edge-can.service",
    }
    cv2.imwrite(str(root / "frame.jpg"), row.render_view(0.2)[0])
    options = ["--canopy", "--json", "--runtime", "onnxruntime"]
    output = run_command(root / "usr/local/bin/edge", "grade", "frame.jpg", *options, cwd=root)
    assert json.loads(output)["canopy_cover"] > 0.2


@pytest.mark.parametrize("jetpack", [JETPACK_6, JETPACK_7], ids=["jetpack6", "jetpack7"])
def test_install_from_a_clone(tmp_path, jetpack, row):
    create_jetpack_root(tmp_path, jetpack)
    run_command(CLONE / "systemd/install.sh", env=get_environment(tmp_path))
    assert_installation_works(tmp_path, row)


@pytest.mark.parametrize("jetpack", [JETPACK_6, JETPACK_7], ids=["jetpack6", "jetpack7"])
def test_install_and_upgrade_from_a_wheelhouse_with_no_network(tmp_path, jetpack, row):
    create_jetpack_root(tmp_path, jetpack)
    (tmp_path / f"usr/lib/python{jetpack.python}/ensurepip").rename(tmp_path / "ensurepip")
    installer = make_wheelhouse(tmp_path, jetpack) / "install.sh"
    command = [require_program("unshare"), "--map-root-user", "--net", "bash", installer]
    run_command(*command, env=get_environment(tmp_path))
    config_path = tmp_path / "etc/edge/sprayer.toml"
    edited_config = config_path.read_text() + "# edited\n"
    config_path.write_text(edited_config)
    [module_path] = tmp_path.glob("opt/edge/lib/*/site-packages/edge/errors.py")
    module_path.write_text("raise ImportError('an older build of the same version')")
    run_command(*command, env=get_environment(tmp_path))
    assert config_path.read_text() == edited_config
    assert_installation_works(tmp_path, row)


def test_wheelhouse_for_another_jetpack_is_refused(tmp_path):
    create_jetpack_root(tmp_path, JETPACK_6)
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels/python-version").write_text("3.12\n")
    (tmp_path / "install.sh").write_text((CLONE / "systemd/install.sh").read_text())
    command = ["bash", tmp_path / "install.sh"]
    result = subprocess.run(command, env=get_environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(r"for Python 3\.12, but python3 is 3\.10", result.stderr)
    assert not (tmp_path / "opt").exists()
