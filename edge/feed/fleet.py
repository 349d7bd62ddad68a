"""Collect the state of every machine on a broker from its `status` and `health` topics."""

from __future__ import annotations

import time
from contextlib import closing, suppress
from typing import Any

from paho.mqtt.client import MQTTMessage
from pydantic import ValidationError

from edge.config import Mqtt
from edge.errors import EdgeError
from edge.feed.client import MqttClient
from edge.feed.messages import MAX_PAYLOAD_BYTES, Health, Status, build_topic
from edge.files.tables import Row

CONNECT_TIMEOUT_S = 4.0


def collect_fleet_status(mqtt: Mqtt, listen_s: float) -> list[Row]:
    """Listen to the broker for `listen_s`, and return a row for each machine, by name."""
    statuses: dict[str, Status] = {}
    healths: dict[str, Health] = {}

    def store_message(_client: Any, _userdata: Any, message: MQTTMessage) -> None:
        *_, device, leaf = message.topic.split("/")
        if len(message.payload) > MAX_PAYLOAD_BYTES:
            return
        with suppress(ValidationError):
            if leaf == "status":
                statuses[device] = Status.model_validate_json(message.payload)
            elif not message.retain:
                healths[device] = Health.model_validate_json(message.payload)

    with closing(MqttClient(mqtt, "status")) as client:
        client.paho.on_message = store_message
        subscriptions = [(build_topic("+", leaf), 0) for leaf in ("status", "health")]
        client.on_connect = lambda: client.paho.subscribe(subscriptions)
        client.open()
        client.connected.wait(CONNECT_TIMEOUT_S)
        if client.paho.is_connected():
            time.sleep(listen_s)
        if not client.paho.is_connected():
            host, port = mqtt.address
            raise EdgeError(f"the broker at {host}:{port}: {client.last_error or 'no answer'}")
    return [
        _describe_machine(device, statuses.get(device), healths.get(device))
        for device in sorted({*statuses, *healths})
    ]


def _describe_machine(device: str, status: Status | None, health: Health | None) -> Row:
    if status and status.state == "offline":
        state = "offline"
        health = None
    else:  # a hung daemon keeps its connection, and so its retained status
        state = "online" if health else "silent"
    latest = health or status
    bundle = latest.bundle if latest else None
    return {
        "device": device,
        "state": state,
        "version": status.version if status else None,
        "bundle": bundle or (health.bundle_sha256[:12] if health else None),
        "job": latest.job if latest else None,
        "mode": health.mode if health else None,
        "faults": "; ".join(health.faults) if health else None,
    }
