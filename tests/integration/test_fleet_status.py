from importlib.metadata import version

from support.colour_model import write_daemon_config
from support.processes import (
    parse_json_lines,
    publish_message,
    run_edge,
    start_daemon,
    subscribe_to_feed,
    wait_until,
)

from edge.daemon.broker_process import find_free_port

JOBS = '[[jobs]]\nname = "North"\nrates = { base_l_ha = 300 }'


def test_status_lists_running_offline_and_silent_machines(tmp_path, mosquitto, long_video):
    config = write_daemon_config(
        tmp_path, long_video, mosquitto.url, rates=JOBS, speed='source = "mqtt"'
    )
    publish_message(mosquitto.port, "edge/v1/parked/status", {"state": "offline"}, "-r")
    publish_message(mosquitto.port, "edge/v1/hung/status", {"state": "online"}, "-r")
    publish_message(mosquitto.port, "edge/v1/other/status", "not JSON", "-r")
    with subscribe_to_feed(mosquitto.port) as get_messages, start_daemon(config):
        wait_until(lambda: get_messages("health"), 60)
        publish_message(
            mosquitto.port, "edge/v1/rig/in/control", {"job": "North", "mode": "uniform"}
        )
        wait_until(lambda: (health := get_messages("health")[-1]).get("job") and health["faults"])
        hung, parked, running = parse_json_lines(
            run_edge("status", "--config", config, "--json").stdout
        )
    assert hung["state"] == "silent"
    assert parked["state"] == "offline"
    assert "no speed reading" in running.pop("faults")
    assert running == {
        "device": "rig",
        "state": "online",
        "version": version("edge-sprayer"),
        "bundle": "colour",
        "job": "North",
        "mode": "uniform",
    }


def test_status_names_a_broker_that_is_not_reachable():
    port = find_free_port()
    result = run_edge("status", "--url", f"mqtt://127.0.0.1:{port}")
    assert result.returncode == 1
    assert result.stderr.startswith(f"edge: the broker at 127.0.0.1:{port}: not reachable")
