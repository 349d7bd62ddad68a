import multiprocessing
import socket
import subprocess
from contextlib import ExitStack, closing

import pytest
from support.processes import is_listening, publish_message, require_program, wait_until

from edge.config import Mqtt
from edge.daemon.broker_process import EmbeddedBroker, find_free_port
from edge.feed.client import MqttClient

# MQTT 3.1.1 packets.
CONNECT = b"\x10\x0d\x00\x04MQTT\x04\x02\x00\x3c\x00\x01x"
CONNACK = b"\x20\x02\x00\x00"
PINGREQ = b"\xc0\x00"
PINGRESP = b"\xd0\x00"


@pytest.fixture(scope="module")
def port():
    free_port = find_free_port()
    with closing(EmbeddedBroker(Mqtt(embedded_port=free_port))) as broker:
        broker.wait_until_ready()
        yield free_port


def build_subscribe_command(port, topic_filter, *options):
    command = [require_program("mosquitto_sub"), "-h", "127.0.0.1", "-p", port, "-t", topic_filter]
    return list(map(str, [*command, "-W", 10, "-F", "%t %p %r %q", *options]))


def receive_messages(*arguments):
    return subprocess.run(build_subscribe_command(*arguments), capture_output=True, text=True)


@pytest.mark.parametrize("qos", [0, 1])
def test_subscriber_receives_the_latest_retained_message(port, qos):
    for payload in ("old", "new"):
        publish_message(port, "latest/a", payload, "-r", "-q", 1)
    assert (
        receive_messages(port, "latest/+", "-C", 1, "-q", qos).stdout == f"latest/a new 1 {qos}\n"
    )


def test_empty_payload_clears_a_retained_message(port):
    for topic, payload in (("clear/a", "1"), ("clear/b", "2"), ("clear/a", "")):
        publish_message(port, topic, payload, "-r", "-q", 1)
    assert receive_messages(port, "clear/#", "-C", 1).stdout == "clear/b 2 1 0\n"


def test_client_receives_nothing_for_another_clients_subscription(port):
    publish_message(port, "other/a", "1", "-r", "-q", 1)
    # A persistent session keeps its subscription after it disconnects.
    assert receive_messages(port, "other/#", "-C", 1, "-c", "-i", "other").stdout
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
        connection.sendall(CONNECT)
        assert connection.recv(4, socket.MSG_WAITALL) == CONNACK
        connection.sendall(PINGREQ)
        assert connection.recv(100) == PINGRESP


def test_mqtt_5_client_is_refused(port):
    """docs/jetson.md states this limit."""
    result = receive_messages(port, "any", "-V", "mqttv5", "-C", 1, "-W", 3)
    assert result.returncode != 0
    assert result.stdout == ""
    assert "Timed out" not in result.stderr


def test_client_is_alive_while_the_broker_is_unreachable():
    client = MqttClient(Mqtt(embedded_port=find_free_port()), "test")
    assert not client.is_alive
    with closing(client):
        client.open()
        assert client.is_alive
    assert not client.is_alive


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_client_is_not_alive_after_its_network_thread_raises(port):
    with closing(MqttClient(Mqtt(embedded_port=port), "test")) as client:
        client.on_connect = lambda: 1 / 0
        client.open()
        wait_until(lambda: not client.is_alive)


def test_killed_broker_is_restarted():
    free_port = find_free_port()
    earlier_processes = set(multiprocessing.active_children())
    with closing(EmbeddedBroker(Mqtt(embedded_port=free_port))) as broker:
        broker.wait_until_ready()
        [process] = set(multiprocessing.active_children()) - earlier_processes
        process.kill()
        process.join()
        assert not is_listening(free_port)
        wait_until(lambda: broker.restart_if_failed() or is_listening(free_port))


def test_no_message_is_lost_while_another_client_subscribes(port):
    received = []
    clients = [MqttClient(Mqtt(embedded_port=port), "test") for _ in range(4)]
    first, second, publisher, late_subscriber = (client.paho for client in clients)
    second.on_message = lambda _client, _data, message: received.append(message.payload)
    with ExitStack() as stack:
        for client in clients:
            stack.enter_context(closing(client)).open()
            assert client.connected.wait(10)
        publisher.publish("burst/a", "retained", retain=True)
        first.subscribe("burst/a")
        second.subscribe("burst/#")
        wait_until(lambda: received)
        for index in range(200):
            publisher.publish("burst/a", index)
            late_subscriber.subscribe(f"other/{index}")
        wait_until(lambda: {b"%d" % index for index in range(200)} <= set(received), 10)
