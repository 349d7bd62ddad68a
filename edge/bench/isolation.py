"""Keeps a benchmark's commands away from any machine."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from edge.config import Config, Mqtt, Rates, Speed
from edge.daemon.broker_process import EmbeddedBroker, find_free_port
from edge.errors import EdgeError
from edge.feed.publisher import FeedPublisher

CONNECT_TIMEOUT_S = 10.0
MIN_KMH = 1.0  # control treats much less as a standstill


def isolate_config(config: Config) -> Config:
    """Return `config` with a broker and a cab page on free loopback ports, and a fixed speed."""
    web_changes = {"host": "127.0.0.1", "port": 0, "token_file": None}
    return config.model_copy(
        update={
            "mqtt": Mqtt(embedded_port=find_free_port()),
            "web": config.web.model_copy(update=web_changes),
            "speed": Speed(source="fixed", kmh=max(config.speed.kmh, MIN_KMH)),
            "rates": config.rates or Rates(base_l_ha=300),
            "field": None,
            "jobs": [],
            "bench_test": True,
        }
    )


@contextmanager
def open_private_feed(config: Config) -> Iterator[tuple[Config, FeedPublisher]]:
    """Yield the isolated `config`, and a publisher that is connected to its broker."""
    config = isolate_config(config)
    with closing(EmbeddedBroker(config.mqtt)) as broker:
        broker.wait_until_ready()
        with FeedPublisher(config, "bench", time.monotonic, login=broker.login) as feed:
            if not feed.name_checked.wait(CONNECT_TIMEOUT_S):
                raise EdgeError("the embedded broker does not answer")
            yield config, feed
