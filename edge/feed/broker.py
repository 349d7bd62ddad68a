"""The embedded MQTT 3.1.1 broker, on loopback. Only the daemon may publish outside `in/`."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from amqtt.broker import Broker
from amqtt.contexts import Action
from amqtt.errors import AMQTTError, BrokerError
from amqtt.plugins.base import BaseAuthPlugin, BaseTopicPlugin
from amqtt.session import Session
from paho.mqtt.client import topic_matches_sub

from edge.errors import EdgeError
from edge.feed.client import DAEMON_USER

SUBSCRIPTION_REFUSED = 0x80  # SUBACK return code


def run_broker(port: int, password: str, on_ready: Callable[[], None]) -> None:
    """Serve on `port` until the process ends. `password` is that of DAEMON_USER."""
    logging.getLogger("amqtt").setLevel(logging.CRITICAL)
    logging.getLogger("transitions").setLevel(logging.CRITICAL)

    async def serve_forever() -> None:
        config = {
            "listeners": {"default": {"type": "tcp", "bind": f"127.0.0.1:{port}"}},
            "plugins": {
                f"{__name__}.AuthenticationPlugin": {"password": password},
                f"{__name__}.TopicAccessPlugin": {},
            },
        }
        await _RetainingBroker(config).start()
        on_ready()
        await asyncio.Event().wait()

    try:
        asyncio.run(serve_forever())
    except BrokerError as error:
        raise EdgeError(
            f"the embedded broker cannot listen on 127.0.0.1:{port} ({error.__cause__}); set "
            "mqtt.url to use a broker that runs there, or choose another mqtt.embedded_port"
        ) from error


class _RetainingBroker(Broker):
    """Stores retained messages itself, and sends them only to a client that subscribes.

    amqtt sends each new client the retained messages for other clients' subscriptions. A client
    that only publishes then closes with unread data, which resets the connection and loses its
    message.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._payload_and_qos_by_topic: dict[str, tuple[bytes, int]] = {}
        self._delivery_tasks: set[asyncio.Task[None]] = set()
        self._run_topic_plugins = self.plugins_manager.map_plugin_topic
        self.plugins_manager.map_plugin_topic = self._check_topic_access

    async def retain_message(
        self, source_session: Session | None, topic_name: str, data: bytes, qos: int | None = None
    ) -> None:
        if data:
            self._payload_and_qos_by_topic[topic_name] = (data, qos or 0)
        else:
            self._payload_and_qos_by_topic.pop(topic_name, None)

    async def add_subscription(self, subscription: tuple[str, int], session: Session) -> int:
        granted_qos = await super().add_subscription(subscription, session)
        if granted_qos != SUBSCRIPTION_REFUSED:
            for topic in self._payload_and_qos_by_topic:
                if topic_matches_sub(subscription[0], topic):
                    task = asyncio.create_task(self._send_retained(topic, session, granted_qos))
                    self._delivery_tasks.add(task)
                    task.add_done_callback(self._delivery_tasks.discard)
        return granted_qos

    async def _check_topic_access(
        self, *, session: Session, topic: str, action: Action
    ) -> dict[Any, str | bool | None]:
        # amqtt awaits this while it iterates over the subscriptions. If a client subscribed
        # meanwhile, the iteration would raise, and the message would miss its other subscribers.
        if action == Action.RECEIVE:
            return {}
        return await self._run_topic_plugins(session=session, topic=topic, action=action)

    async def _send_retained(self, topic: str, session: Session, max_qos: int) -> None:
        # The message may be cleared, or the client may disconnect, before it is acknowledged.
        with suppress(KeyError, OSError, asyncio.TimeoutError, AMQTTError):
            payload, qos = self._payload_and_qos_by_topic[topic]
            _, handler = self.sessions[session.client_id]
            await handler.mqtt_publish(topic, payload, min(qos, max_qos), retain=True)


class AuthenticationPlugin(BaseAuthPlugin):
    @dataclass
    class Config:
        password: str = ""

    async def authenticate(self, *, session: Session) -> bool:
        if _is_daemon(session):
            password = (session.password or "").encode()
            return secrets.compare_digest(password, self.config.password.encode())
        # amqtt publishes a last will without consulting TopicAccessPlugin.
        return not session.will_flag or _is_public_topic(session.will_topic)


class TopicAccessPlugin(BaseTopicPlugin):
    async def topic_filtering(
        self,
        *,
        session: Session | None = None,
        topic: str | None = None,
        action: Action | None = None,
    ) -> bool:
        return action != Action.PUBLISH or _is_daemon(session) or _is_public_topic(topic)


def _is_daemon(session: Session | None) -> bool:
    return session is not None and session.username == DAEMON_USER


def _is_public_topic(topic: str | None) -> bool:
    """Any client may publish below a device's `in/`, and outside `edge/`."""
    return re.match(r"(?!edge/)|edge/v1/[^/]+/in/", topic or "") is not None
