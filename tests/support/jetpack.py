"""An imitation of JetPack's system Python: its versions of pip, NumPy, OpenCV and packaging.

The kernel's release contains "tegra". TensorRT and pycuda are empty modules.
"""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

UV = Path(__file__).parents[2] / ".venv-uv/bin/uv"
PYCUDA_METADATA = "Metadata-Version: 2.1\nName: pycuda\nVersion: 2026.1\n"


@dataclass(frozen=True)
class JetPack:
    version: int
    python: str
    pip: str
    kernel_release: str
    packages: tuple[str, ...]


JETPACK_6 = JetPack(
    6, "3.10", "22.0.2", "5.15.148-tegra", ("numpy==1.21.5", "packaging==21.3", "pyparsing==2.4.7")
)
JETPACK_7 = JetPack(7, "3.12", "24.0", "6.8.12-tegra", ("numpy==1.26.4", "packaging==24.0"))


def run_command(*arguments, **options):
    """Return the command's standard output. Fail the test if its exit status is not 0."""
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def find_python(version):
    if not UV.exists():
        pytest.skip(f"{UV} is absent; run ./bootstrap.sh dev")
    command = [UV, "python", "find", "--system", "--no-project", version]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"Python {version} is not installed; .ci/run installs it")
    return Path(result.stdout.strip()).resolve()


def create_jetpack_root(root, jetpack):
    """Write the imitation below `root`, with its interpreter at usr/bin/python3."""
    real_python = find_python(jetpack.python)
    real_library = Path(run_command(real_python, "-c", "import os; print(os.__file__)")).parent
    library = root / f"usr/lib/python{jetpack.python}"
    site_packages = library / "site-packages"
    cuda_headers = root / "usr/local/cuda/include"
    for directory in (site_packages, root / "usr/bin", root / "etc", cuda_headers):
        directory.mkdir(parents=True)
    shutil.copy(real_python, root / "usr/bin/python3")
    for path in real_library.iterdir():
        if path.name not in ("site-packages", "ensurepip", "EXTERNALLY-MANAGED"):
            (library / path.name).symlink_to(path)
    for path in real_library.parent.glob("libpython*"):
        (library.parent / path.name).symlink_to(path)
    _copy_ensurepip(real_library / "ensurepip", library / "ensurepip", jetpack.pip)

    install = [
        UV,
        "pip",
        "install",
        "--python",
        real_python,
        "--no-deps",
        "--target",
        site_packages,
    ]
    run_command(*install, "opencv-python-headless==4.8.1.78", *jetpack.packages)
    shutil.rmtree(next(site_packages.glob("opencv_*.dist-info")))  # JetPack's has no metadata
    files = {
        "tegra.pth": f"import platform; platform.release = lambda: {jetpack.kernel_release!r}\n",
        "tensorrt.py": "",
        "pycuda/driver.py": "",
        "pycuda-2026.1.dist-info/METADATA": PYCUDA_METADATA,
    }
    for name, text in files.items():
        (site_packages / name).parent.mkdir(exist_ok=True)
        (site_packages / name).write_text(text)
    (root / "etc/nv_tegra_release").touch()
    (cuda_headers / "curand.h").touch()


def _copy_ensurepip(source, destination, pip_version):
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("pip-*", "__pycache__"))
    download = [sys.executable, "-m", "pip", "download", "--dest", destination / "_bundled"]
    run_command(*download, f"pip=={pip_version}")
    module = destination / "__init__.py"
    module.write_text(re.sub(r'(?<=_PIP_VERSION = )".*"', repr(pip_version), module.read_text()))
