"""The cab page's server: the daemon's state, camera views and photos, and the driver's input."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import cv2
from aiohttp import web
from pydantic import Field

from edge.arrays import Array, Image
from edge.config import Config
from edge.control.events import Mode
from edge.errors import EdgeError
from edge.field.photo_masks import render_marked_photo
from edge.files.toml import StrictModel
from edge.position.offsets import compute_section_offset_m
from edge.web.auth import load_token
from edge.web.coverage import CoverageTrack
from edge.web.server import PageServer, read_body
from edge.web.tank import TankLevelTracker

STATE_TIMEOUT_S = 0.6
VIEW_CACHE_S = 0.18  # a view is encoded once for all clients
TRACK_PAGE_SIZE = 5000
MIN_SAMPLE_L = 20.0  # the volume a run must use before its mean rate predicts `tank_ha`
State = dict[str, Any]


class CabAction(StrictModel):
    mode: Mode | None = None
    job: str | None = None  # empty for none
    pulse: str | None = None
    flag: Literal[True] | None = None
    override: Literal[True] | None = None
    new_application: Literal[True] | None = None


class TankFill(StrictModel):
    level_l: float = Field(ge=0)


class CabPage(PageServer):
    def __init__(
        self,
        config: Config,
        run: str,
        outlines: Mapping[str | None, list[Array]],
        read_state: Callable[[], State | None],
        render_view: Callable[[Mapping[str, Any]], Image | None],
        send_press: Callable[[dict[str, Any]], None],
    ) -> None:
        self._config = config
        self._run = run
        self._outlines = outlines
        self._read_state = read_state
        self._render_view = render_view
        self._send_press = send_press
        self._view_cache: dict[int, tuple[float, bytes]] = {}
        self._track = CoverageTrack()
        self._tank = TankLevelTracker(config, run)
        routes = [
            web.get("/machine", self._get_machine),
            web.get("/state", self._get_state),
            web.get("/track", self._get_track),
            web.get("/outlines", self._get_outlines),
            web.get(r"/views/{index:\d}", self._get_view),
            web.get(r"/photos/{name:\d+/[a-z]+/\d+\.jpg}", self._get_photo),
            web.post("/press", self._handle_press),
            web.post("/tank", self._handle_tank_fill),
        ]
        super().__init__("cab", routes, config.web.host, config.web.port, load_token(config))

    def sample_state(self) -> None:
        """Extend the track and store the tank's level. Call a few times a second."""
        if state := self._read_state():
            self._track.add_state(state)
            self._tank.save_level(state["used_l"])

    def _require_current_state(self) -> State:
        state = self._read_state()
        if state is None or time.monotonic() - state["published_s"] > STATE_TIMEOUT_S:
            raise web.HTTPServiceUnavailable(text="the daemon does not answer")
        return state

    async def _get_state(self, _: web.Request) -> web.Response:
        state = self._require_current_state()
        tank_l = self._tank.get_level_l(state["used_l"])
        tank_ha = None
        if tank_l is not None and state["base_l_ha"]:
            tank_ha = tank_l / state["base_l_ha"]
            if min(state["used_l"], state["uniform_l"]) >= MIN_SAMPLE_L:
                tank_ha *= state["uniform_l"] / state["used_l"]
        return web.json_response(state | {"tank_l": tank_l, "tank_ha": tank_ha})

    async def _get_machine(self, _: web.Request) -> web.Response:
        config = self._config
        return web.json_response(
            {
                "run": self._run,
                "device": config.device,
                "tank_capacity_l": config.machine.tank_l,
                "antenna_ahead_m": config.speed.antenna_ahead_of_nozzles_m,
                "cameras": [
                    {"name": camera.name, "sideways": camera.scene_moves in ("left", "right")}
                    for camera in config.cameras
                ],
                "sections": [
                    {
                        "name": section.name,
                        "camera": section.camera,
                        "band": section.band,
                        "offset_m": compute_section_offset_m(config, section),
                        "width_m": config.get_served_width_m(section),
                    }
                    for section in config.sections
                ],
                "jobs": [job.name for job in config.jobs],
            }
        )

    async def _get_track(self, request: web.Request) -> web.Response:
        if not re.fullmatch(r"[0-9]{1,9}", start := request.query.get("from", "0")):
            raise EdgeError("`from` must be the index of a point")
        return web.json_response(self._track.points[int(start) : int(start) + TRACK_PAGE_SIZE])

    async def _get_outlines(self, _: web.Request) -> web.Response:
        outlines = self._outlines.get(self._require_current_state()["job"], [])
        return web.json_response([self._track.project_line(outline) for outline in outlines])

    async def _get_view(self, request: web.Request) -> web.Response:
        index = int(request.match_info["index"])
        cameras = self._require_current_state()["cameras"]
        encoded_s, jpeg = self._view_cache.get(index, (0.0, b""))
        is_due = time.monotonic() - encoded_s >= VIEW_CACHE_S
        frame = cameras[index]["frame"] if is_due and index < len(cameras) else None
        if frame and (image_bgr := self._render_view(frame)) is not None:
            jpeg = cv2.imencode(".jpg", image_bgr, (cv2.IMWRITE_JPEG_QUALITY, 75))[1].tobytes()
            self._view_cache[index] = time.monotonic(), jpeg
        if not jpeg:
            raise web.HTTPNotFound(text="no frame yet")
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def _get_photo(self, request: web.Request) -> web.Response:
        path = self._config.log_dir / request.match_info["name"]
        jpeg = await asyncio.to_thread(render_marked_photo, path)  # /state must not wait for it
        if jpeg is None:
            raise web.HTTPNotFound(text="the photo is not stored")
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def _handle_press(self, request: web.Request) -> web.Response:
        action = await read_body(request, CabAction)
        state = self._require_current_state()  # an action must not be queued for a hung daemon
        if len(fields := action.model_dump(exclude_none=True)) != 1:
            raise EdgeError(f"give one of {', '.join(CabAction.model_fields)}")
        if action.job and not self._config.get_job(action.job):
            raise EdgeError(f"there is no job {action.job!r}")
        if action.pulse is not None and action.pulse not in (
            section.name for section in self._config.sections
        ):
            raise EdgeError(f"there is no section {action.pulse!r}")
        if action.pulse and not state["may_pulse"]:
            raise EdgeError("a pulse needs a standstill, rates, and a mode other than off")
        if action.override and not state["may_override"]:
            raise EdgeError("there is nothing to override: the position is known")
        self._send_press(fields)
        return web.json_response({})

    async def _handle_tank_fill(self, request: web.Request) -> web.Response:
        level_l = (await read_body(request, TankFill)).level_l
        capacity_l = self._config.machine.tank_l or 0
        if level_l > capacity_l:
            raise EdgeError(f"{level_l:g} L is more than machine.tank_l, {capacity_l:g} L")
        self._tank.set_level(level_l, self._require_current_state()["used_l"])
        return web.json_response({})
