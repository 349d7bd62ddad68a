"""A page that flashes an irregular pattern in step with this computer's monotonic clock."""

from __future__ import annotations

import threading
import time

import numpy as np
from aiohttp import web

from edge.arrays import Array
from edge.config import Config
from edge.web.auth import load_token
from edge.web.server import PageServer

SLOT_S = 0.2  # at most 2.5 flashes a second, under the 3 that can trigger a seizure
PATTERN = np.random.default_rng(7).integers(2, size=127)


def is_lit_at(times_s: Array) -> Array:
    return PATTERN[(times_s // SLOT_S).astype(int) % len(PATTERN)]


class FlashPage(PageServer):
    def __init__(self, config: Config) -> None:
        self.opened = threading.Event()
        routes = [web.get("/clock", self._get_clock)]
        super().__init__("flash", routes, config.web.host, config.web.port, load_token(config))

    async def _get_clock(self, _: web.Request) -> web.Response:
        self.opened.set()
        return web.json_response(
            {"now_s": time.monotonic(), "slot_s": SLOT_S, "pattern": PATTERN.tolist()}
        )
