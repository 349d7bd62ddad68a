from pathlib import Path

import tomli
from support.processes import run_edge


def test_version_option_prints_the_project_version():
    project = tomli.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    result = run_edge("--version")
    assert (result.returncode, result.stdout) == (0, f"edge {project['version']}\n")
