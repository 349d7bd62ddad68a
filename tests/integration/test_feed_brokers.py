import json
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
from support.processes import (
    EDGE,
    Mosquitto,
    publish_message,
    require_program,
    start_process,
    subscribe_to_feed,
    wait_until,
)

from edge.config import Mqtt
from edge.control.controller import Controller
from edge.daemon.broker_process import EmbeddedBroker, find_free_port
from edge.errors import EdgeError
from edge.feed import messages
from edge.feed.publisher import MAX_QUEUED_ALERTS, FeedPublisher
from edge.simulation.example import create_example_config

ROOT = Path(__file__).parents[2]
PREFIX = "edge/v1/sprayer-1/"


def create_publisher(mqtt, login=None):
    config = create_example_config(device="sprayer-1", mqtt=mqtt, speed={"source": "mqtt"})
    return FeedPublisher(config, "run", time.monotonic, login=login)


def create_command():
    return Controller(create_example_config(), "run").tick(0).command


def test_published_schemas_match_the_models():
    for topic_suffix, schema in messages.build_json_schemas().items():
        path = ROOT / "docs" / "schemas" / f"{topic_suffix.replace('/', '-')}.json"
        assert json.loads(path.read_text()) == schema, "run: edge schemas --out docs/schemas"


def test_embedded_broker_accepts_commands_only_from_the_daemon():
    port = find_free_port()
    with closing(EmbeddedBroker(Mqtt(embedded_port=port))) as broker:
        broker.wait_until_ready()
        with (
            subscribe_to_feed(port) as get_messages,
            create_publisher({"embedded_port": port}, broker.login) as feed,
        ):
            wait_until(lambda: get_messages("status"))
            publish_message(port, PREFIX + "command", {"seq": -1})
            assert publish_message(
                port, PREFIX + "command", {"seq": -2}, "-u", "edge-daemon", "-P", "x"
            ).returncode
            will = ["--will-topic", PREFIX + "command", "--will-payload", '{"seq": -3}']
            assert publish_message(port, PREFIX + "in/speed", {"kmh": 1}, *will).returncode
            for _ in range(20):  # its sender disconnects at once, which must not lose it
                publish_message(port, PREFIX + "in/control", {"mode": "off"})
                assert [event.mode for event in wait_until(feed.drain_events)] == ["off"]
            with subscribe_to_feed(port) as get_late_messages:
                assert wait_until(lambda: get_late_messages("status"))[0]["state"] == "online"
            feed.publish("command", create_command())
            assert [command["seq"] for command in wait_until(lambda: get_messages("command"))] == [
                0
            ]
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        bound = [
            fields[1]
            for fields in sockets
            if fields[1].endswith(f":{port:04X}") and fields[3] == "0A"
        ]
        assert bound == [f"0100007F:{port:04X}"]


def test_embedded_broker_reports_a_port_in_use(mosquitto):
    broker = EmbeddedBroker(Mqtt(embedded_port=mosquitto.port))
    with closing(broker), pytest.raises(EdgeError, match=r"cannot listen .* mqtt\.url"):
        broker.wait_until_ready()


def test_retained_malformed_and_huge_messages_are_ignored_and_counted(mosquitto):
    publish_message(mosquitto.port, PREFIX + "in/control", {"mode": "off"}, "-r")
    with create_publisher({"url": mosquitto.url}) as feed:
        wait_until(lambda: feed.client.ignored_count == 1)
        for payload in (
            "{",
            '{"kmh": NaN}',
            '{"kmh": "5"}',
            '{"kmh": 1}' + " " * 20_000,
            {"kmh": 4},
        ):
            publish_message(mosquitto.port, PREFIX + "in/speed", payload)
        assert [event.kmh for event in wait_until(feed.drain_events)] == [4]
        assert feed.client.ignored_count == 5


def test_outage_queues_alerts_and_drops_commands(tmp_path):
    settings = f"allow_anonymous true\npersistence true\npersistence_location {tmp_path}/\n"
    with Mosquitto(tmp_path, settings) as broker, create_publisher({"url": broker.url}) as feed:
        with subscribe_to_feed(broker.port, "-c", "-i", "cab") as get_messages:
            wait_until(lambda: get_messages("status"))
        broker.process.terminate()
        wait_until(lambda: not feed.client.paho.is_connected())
        controller = Controller(create_example_config(), "run")
        feed.publish("command", create_command())
        feed.send_alerts([controller.create_alert(at_s, "storage", "", "") for at_s in range(300)])
        broker.process.wait()
        broker.start()
        with subscribe_to_feed(broker.port, "-c", "-i", "cab") as get_messages:
            wait_until(
                lambda: feed.send_alerts([]) or len(get_messages("alert")) == MAX_QUEUED_ALERTS
            )
            assert [alert["at_ms"] for alert in get_messages("alert")] == list(
                range(0, 200_000, 1000)
            )
            assert get_messages("command") == []
            assert get_messages("status")[-1]["state"] == "online"


def test_publisher_corrects_a_stale_offline_status(mosquitto):
    with (
        subscribe_to_feed(mosquitto.port) as get_messages,
        create_publisher({"url": mosquitto.url}),
    ):
        wait_until(lambda: get_messages("status"))
        publish_message(mosquitto.port, PREFIX + "status", {"state": "offline"}, "-r")
        wait_until(lambda: len(get_messages("status")) == 3)
        assert get_messages("status")[-1]["state"] == "online"


@pytest.fixture(scope="module")
def credentials_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    for name, signer in (("ca", None), ("stranger", None), ("broker", "ca"), ("daemon", "ca")):
        command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        command += f" -keyout {name}.key -out {name}.crt -addext subjectAltName=IP:127.0.0.1"
        if signer:
            command += f" -CA {signer}.crt -CAkey {signer}.key -addext basicConstraints=CA:FALSE"
        else:
            command += " -addext keyUsage=keyCertSign"
        subprocess.run(
            [require_program("openssl"), *command.split()],
            cwd=directory,
            check=True,
            capture_output=True,
        )
    (directory / "passwords").write_text(
        "".join(f"{user}:{user}-secret\n" for user in ("daemon", "cab", "machine", "viewer"))
    )
    subprocess.run(
        [require_program("mosquitto_passwd"), "-U", directory / "passwords"],
        check=True,
        capture_output=True,
    )
    (directory / "edge.acl").write_text((ROOT / "examples/mosquitto/edge.acl").read_text())
    (directory / "secret").write_text("daemon-secret\n")
    return directory


def create_example_broker(credentials_directory, directory, certificates=False):
    text = (ROOT / "examples/mosquitto/edge.conf").read_text().replace("listener 8883", "")
    if certificates:
        text = text.replace("# require_", "require_").replace("# use_", "use_")
    return Mosquitto(directory, text.replace("/etc/mosquitto/edge", str(credentials_directory)))


def test_example_acl_limits_each_user_to_its_topics(credentials_directory, tmp_path):
    def build_login_arguments(user):
        return ["--cafile", credentials_directory / "ca.crt", "-u", user, "-P", f"{user}-secret"]

    with (
        create_example_broker(credentials_directory, tmp_path) as broker,
        subscribe_to_feed(broker.port, *build_login_arguments("viewer")) as get_messages,
    ):
        mqtt = {
            "url": f"mqtts://127.0.0.1:{broker.port}",
            "ca_file": credentials_directory / "ca.crt",
        }
        with create_publisher(
            mqtt | {"username": "daemon", "password_file": credentials_directory / "secret"}
        ) as feed:
            wait_until(lambda: get_messages("status"))
            assert publish_message(
                broker.port, PREFIX + "in/speed", {}, "--cafile", credentials_directory / "ca.crt"
            ).returncode
            for user in ("viewer", "cab", "machine"):
                for topic_suffix in ("command", "in/control", "in/speed"):
                    publish_message(
                        broker.port,
                        PREFIX + topic_suffix,
                        {"from": user},
                        "-q",
                        1,
                        *build_login_arguments(user),
                    )
            feed.publish("command", create_command())
            assert [
                command.get("from") for command in wait_until(lambda: get_messages("command"))
            ] == [None]
            assert get_messages("in/control") == [{"from": "cab"}]
            assert get_messages("in/speed") == [{"from": "machine"}]


def test_client_certificate_authenticates(credentials_directory, tmp_path):
    with create_example_broker(credentials_directory, tmp_path, certificates=True) as broker:
        mqtt = {
            "url": f"mqtts://127.0.0.1:{broker.port}",
            "ca_file": credentials_directory / "ca.crt",
        }
        with create_publisher(
            mqtt
            | {
                "cert_file": credentials_directory / "daemon.crt",
                "key_file": credentials_directory / "daemon.key",
            }
        ) as feed:
            assert feed.name_checked.wait(10)


@pytest.mark.parametrize(
    ("authority", "password", "expected_output"),
    [
        ("ca", "daemon-secret", "Connected"),
        ("ca", "a-wrong-secret", "refused the connection"),
        ("stranger", "daemon-secret", "certificate verify failed"),
    ],
)
def test_password_from_the_environment_is_never_printed(
    credentials_directory, tmp_path, monkeypatch, authority, password, expected_output
):
    monkeypatch.setenv("EDGE_MQTT_PASSWORD", password)
    with create_example_broker(credentials_directory, tmp_path) as broker:
        (tmp_path / "receiver.toml").write_text(
            f'device = "sprayer-1"\n[mqtt]\nurl = "mqtts://127.0.0.1:{broker.port}"\n'
            f'username = "daemon"\nca_file = "{credentials_directory / authority}.crt"\n'
        )
        with start_process([*EDGE, "sprayer", "--config", tmp_path / "receiver.toml"]) as receiver:
            wait_until(lambda: receiver.has_output(expected_output))
    assert not receiver.has_output("secret")
