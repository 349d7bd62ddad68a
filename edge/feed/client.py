"""An MQTT client that reconnects indefinitely, and logs each change of connection error."""

from __future__ import annotations

import logging
import os
import secrets
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode
from pydantic import ValidationError

from edge.config import Mqtt
from edge.control.commands import Message
from edge.errors import EdgeError
from edge.feed.messages import MAX_PAYLOAD_BYTES

PASSWORD_VARIABLE = "EDGE_MQTT_PASSWORD"
DAEMON_USER = "edge-daemon"  # on the embedded broker
KEEPALIVE_S = 4
THREAD_START_TIMEOUT_S = 5.0
Payload = TypeVar("Payload", bound=Message)
Login = tuple[str, str | None]
log = logging.getLogger(__name__)


class MqttClient:
    """A paho client with validated payloads. `role` becomes part of the client ID."""

    def __init__(self, mqtt: Mqtt, role: str, login: Login | None = None) -> None:
        self._mqtt = mqtt
        self._address = "{}:{}".format(*mqtt.address)
        self._qos_by_topic: dict[str, int] = {}
        self.last_error: str | None = None
        self._closing = False
        self.connected = threading.Event()  # set from the first connection on
        self.on_connect: Callable[[], object] = lambda: None
        self.ignored_count = 0  # inbound messages that were retained, too large or malformed
        self._network_thread: threading.Thread | None = None
        self._network_thread_started = threading.Event()
        # Two clients with the same ID disconnect each other indefinitely.
        self.paho = Client(CallbackAPIVersion.VERSION2, f"edge-{role}-{secrets.token_hex(4)}")
        if login := login or _read_login(mqtt):
            self.paho.username_pw_set(*login)
        if mqtt.tls:
            self.paho.tls_set_context(_create_tls_context(mqtt))
        self.paho.connect_timeout = 2
        self.paho.reconnect_delay_set(1, 1)
        self.paho.on_pre_connect = self._record_network_thread
        self.paho.on_socket_open = _disable_nagle
        self.paho.on_connect = self._handle_connect
        self.paho.on_connect_fail = lambda *_: self._report_error(
            f"not reachable ({sys.exc_info()[1]})"
        )
        self.paho.on_disconnect = self._handle_disconnect

    def subscribe_to_topic(
        self,
        topic: str,
        payload_type: type[Payload],
        on_message: Callable[[Payload], None],
        qos: int = 0,
        retained: bool = False,
    ) -> None:
        """Call `on_message`, on the network thread, with each valid message. Use before `open`."""

        def deliver_message(_client: Client, _data: Any, message: MQTTMessage) -> None:
            if len(message.payload) > MAX_PAYLOAD_BYTES or (message.retain and not retained):
                self.ignored_count += 1
                return
            try:
                parsed = payload_type.model_validate_json(message.payload)
            except ValidationError:
                self.ignored_count += 1
            else:
                on_message(parsed)

        self._qos_by_topic[topic] = qos
        self.paho.message_callback_add(topic, deliver_message)

    def unsubscribe_from_topic(self, topic: str) -> None:
        self._qos_by_topic.pop(topic, None)
        self.paho.message_callback_remove(topic)
        self.paho.unsubscribe(topic)

    def open(self) -> None:
        self.paho.connect_async(*self._mqtt.address, keepalive=KEEPALIVE_S)
        self.paho.loop_start()
        self._network_thread_started.wait(THREAD_START_TIMEOUT_S)

    @property
    def is_alive(self) -> bool:
        """Whether the network thread runs, connected or not."""
        return self._network_thread is not None and self._network_thread.is_alive()

    def close(self) -> None:
        self._closing = True
        self.paho.disconnect()
        self.paho.loop_stop()

    def publish_if_connected(self, topic: str, message: Message) -> MQTTMessageInfo | None:
        """Publish at QoS 0, and only while connected, because a queued message would be stale."""
        return self.paho.publish(topic, message.to_json()) if self.paho.is_connected() else None

    def _record_network_thread(self, *_: Any) -> None:
        self._network_thread = threading.current_thread()
        self._network_thread_started.set()

    def _handle_connect(
        self, client: Client, _data: Any, _flags: Any, code: ReasonCode, _: Any
    ) -> None:
        if code.is_failure:
            self._report_error(f"refused the connection ({code})")
            return
        log.info("Connected to the broker at %s.", self._address)
        self.last_error = None
        if self._qos_by_topic:
            client.subscribe(list(self._qos_by_topic.items()))
        self.on_connect()
        self.connected.set()

    def _handle_disconnect(self, *_: Any) -> None:
        if not self._closing and self.last_error is None:
            self._report_error("closed the connection")

    def _report_error(self, error: str) -> None:
        if error != self.last_error:
            log.warning("The broker at %s: %s. Trying again every second.", self._address, error)
        self.last_error = error


def _disable_nagle(_client: Client, _data: Any, connection: Any) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle stalls for 40 ms


def _read_login(mqtt: Mqtt) -> Login | None:
    if mqtt.username is None:
        return None
    if mqtt.password_file is None:
        return mqtt.username, os.environ.get(PASSWORD_VARIABLE)
    try:
        return mqtt.username, mqtt.password_file.read_text(encoding="utf-8-sig").rstrip("\r\n")
    except OSError as error:
        raise EdgeError(f"{mqtt.password_file}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise EdgeError(f"{mqtt.password_file}: not UTF-8 text") from None


def _create_tls_context(mqtt: Mqtt) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=mqtt.ca_file)
        if mqtt.cert_file:
            context.load_cert_chain(mqtt.cert_file, mqtt.key_file, password="")
    except OSError as error:
        files = ", ".join(str(f) for f in (mqtt.ca_file, mqtt.cert_file, mqtt.key_file) if f)
        raise EdgeError(f"cannot load the certificates {files}: {error}") from error
    return context
