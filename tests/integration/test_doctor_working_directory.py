import os
import subprocess

from support.colour_model import write_daemon_config
from support.processes import EDGE, parse_json_lines, require_program


def test_doctor_reads_the_camera_from_an_inaccessible_working_directory(tmp_path, long_video):
    """As under `sudo -u edge` in another user's home directory."""
    home = tmp_path / "home"
    (home / "clone").mkdir(parents=True)
    command = [*EDGE, "doctor", "--json", "--config", write_daemon_config(tmp_path, long_video)]
    if os.geteuid() == 0:  # root ignores permission bits unless it gives up these capabilities
        dropped = "-dac_override,-dac_read_search"
        command = [require_program("setpriv"), "--bounding-set", dropped, *command]
    result = subprocess.run(
        ["sh", "-c", 'chmod 0 .. && exec "$@"', "sh", *command],
        cwd=home / "clone",
        capture_output=True,
        text=True,
    )
    home.chmod(0o700)
    checks = {check["check"]: check for check in parse_json_lines(result.stdout)}
    assert checks["camera left"]["status"] == "ok", checks["camera left"]
