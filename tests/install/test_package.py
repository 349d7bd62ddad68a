"""Install the package outside the checkout, from a wheel and from a git URL, and run it."""

import json
import os
import sys
import zipfile
from pathlib import Path

import cv2
import pytest
import tomli
from support.jetpack import UV, run_command
from support.synthetic_leaves import draw_vine_leaf

from edge.bundle.reader import open_bundle
from edge.bundle.starters import STARTER_NAMES, STARTERS

CLONE = Path(__file__).parents[2]
MAX_WHEEL_BYTES = 100_000_000
pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("EDGE_TEST_INSTALLER"), reason="needs PyPI; set EDGE_TEST_INSTALLER=1"
    ),
    pytest.mark.real_clock,  # the demo runs the daemon, and shares each installation
]


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    run_command(UV, "build", "--wheel", "--python", sys.executable, "-o", output_directory, CLONE)
    [path] = output_directory.glob("*.whl")
    return path


@pytest.fixture(scope="module", params=["wheel", "git"])
def edge_executable(request, tmp_path_factory):
    """The `edge` of a new environment with no extras. The git URL installs the last commit."""
    if request.param == "wheel":
        requirement = request.getfixturevalue("wheel_path")
    else:
        commit = run_command("git", "-C", CLONE, "rev-parse", "HEAD")
        requirement = f"git+{CLONE.as_uri()}@{commit}"
    directory = tmp_path_factory.mktemp(request.param)
    run_command(UV, "venv", "--python", sys.executable, "venv", cwd=directory)
    run_command(UV, "pip", "install", "--python", "venv", requirement, cwd=directory)
    script = "import edge; print(edge.__file__)"
    module_path = run_command(directory / "venv/bin/python", "-c", script, cwd=directory)
    assert Path(module_path).is_relative_to(directory)
    return directory / "venv/bin/edge"


def test_wheel_is_under_the_size_limit(wheel_path):
    assert wheel_path.stat().st_size < MAX_WHEEL_BYTES


def test_wheel_contains_every_tracked_file_of_its_packages(wheel_path):
    project = tomli.loads((CLONE / "pyproject.toml").read_text())
    expected_names = {
        f"{Path(package).name}/{name}"
        for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
        for name in run_command("git", "-C", CLONE / package, "ls-files").splitlines()
    }
    with zipfile.ZipFile(wheel_path) as wheel:
        assert expected_names - set(wheel.namelist()) == set()


def test_installed_demo_finds_the_drawn_mildew(edge_executable, tmp_path):
    output = run_command(edge_executable, "demo", cwd=tmp_path)
    summary = output.partition("Metres by reason:")[2]
    assert "disease" in summary
    assert cv2.imread(str(tmp_path / "edge-demo.png")) is not None


@pytest.mark.parametrize("starter_name", STARTER_NAMES)
def test_installed_starter_processes_a_photo(edge_executable, starter_name, tmp_path):
    bundle = open_bundle(STARTERS / starter_name)
    command = "grade" if bundle.manifest.task == "segmentation" else "diagnose"
    cv2.imwrite(str(tmp_path / "leaf.jpg"), draw_vine_leaf(12, 0, 200))
    options = ["--bundle", starter_name, "--json"]
    result = json.loads(run_command(edge_executable, command, "leaf.jpg", *options, cwd=tmp_path))
    assert result["bundle_sha256"] == bundle.sha256
    assert result["status"] in ("ok", "unsure", "no_leaf")  # each needs the network's output
