"""Runs the cab page's server in a child process.

The daemon writes its state to shared memory without a lock, so no client can block control.
"""

from __future__ import annotations

import json
import logging
import os
import struct
import time
import zlib
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from edge.arrays import Array, Image
from edge.config import Config
from edge.control.events import (
    Event,
    FieldOverride,
    JobChanged,
    ModeChanged,
    NewApplication,
    PulseRequest,
)
from edge.control.state import ControlState
from edge.daemon.cab_alerts import FaultKey
from edge.daemon.cab_state import CabStateBuilder
from edge.daemon.frame_buffer import FrameMetadata, FrameRingBuffer
from edge.daemon.snapshots import SnapshotSelector
from edge.daemon.supervisor import Supervisor
from edge.daemon.worker_process import SPAWN, WorkerFailure
from edge.field.entries import OperatorFlag
from edge.position.field_map import FieldMap

PUBLISH_INTERVAL_S = 0.1
STARTUP_TIMEOUT_S = 20.0
RESTART_DELAY_S = 5.0
STATE_BYTES = 262_144
READ_ATTEMPTS = 5
NICENESS = 10
_HEADER = struct.Struct("II")  # length and checksum
log = logging.getLogger(__name__)


class SharedState:
    """The latest state as JSON in shared memory. A reader checks its checksum."""

    def __init__(self) -> None:
        self._buffer = SPAWN.RawArray("c", STATE_BYTES)

    def write_state(self, state: Mapping[str, Any]) -> None:
        content = json.dumps(state).encode()[: STATE_BYTES - _HEADER.size]
        self._buffer.raw = _HEADER.pack(len(content), zlib.crc32(content)) + content

    def read_state(self) -> dict[str, Any] | None:
        for _ in range(READ_ATTEMPTS):
            length, checksum = _HEADER.unpack_from(self._buffer)
            content = memoryview(self._buffer)[_HEADER.size : _HEADER.size + length].tobytes()
            if length and zlib.crc32(content) == checksum:
                return json.loads(content)
        return None


class CabProcess:
    """The daemon's end of the cab page: publish the state, and receive the driver's actions."""

    def __init__(
        self,
        config: Config,
        state_builder: CabStateBuilder,
        buffers: Mapping[str, FrameRingBuffer],
        field_maps: Mapping[str | None, FieldMap],
    ) -> None:
        self.address: str | None = None
        self._state_builder = state_builder
        self._shared_state = SharedState()
        self._published_s = -PUBLISH_INTERVAL_S
        self._last_logged_message = ""
        self._pending_events: list[Event | OperatorFlag] = []
        self._server: Supervisor[None, Any] | None = None
        if config.web.enabled:
            outlines = {job: field.compute_outlines() for job, field in field_maps.items()}
            arguments = config, state_builder.run, outlines, self._shared_state, buffers
            self._server = Supervisor(_serve_page, *arguments, restart_delay_s=RESTART_DELAY_S)

    @property
    def pipes(self) -> list[Connection]:
        return self._server.pipes if self._server else []

    def wait_until_served(self) -> None:
        if self._server and self._server.wait_for_message(STARTUP_TIMEOUT_S):
            self._pending_events = self.poll_events(0.0)

    def poll_events(self, now_s: float) -> list[Event | OperatorFlag]:
        events = self._pending_events
        self._pending_events = []
        for message in self._server.poll_messages() if self._server else ():
            match message:
                case WorkerFailure(cause):
                    self._log_on_change(f"There is no cab page: {cause}. Trying again.")
                case {"mode": mode}:
                    events.append(ModeChanged(now_s, mode))
                case {"job": job}:
                    events.append(JobChanged(now_s, job or None))
                case {"pulse": section}:
                    events.append(PulseRequest(now_s, section))
                case {"flag": True}:
                    events.append(OperatorFlag(now_s))
                case {"override": True}:
                    events.append(FieldOverride(now_s))
                case {"new_application": True}:
                    events.append(NewApplication(now_s))
                case str(address):
                    self.address = address
                    self._log_on_change(f"Cab page: {address}")
        return events

    def publish_state(
        self, control: ControlState, faults: Mapping[FaultKey, str], snapshots: SnapshotSelector
    ) -> None:
        if self._server and control.at_s - self._published_s >= PUBLISH_INTERVAL_S:
            self._published_s = control.at_s
            state = self._state_builder.build_state(control, faults, snapshots)
            self._shared_state.write_state(state)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _log_on_change(self, message: str) -> None:
        if message != self._last_logged_message:
            log.info("%s", message)
        self._last_logged_message = message


def _serve_page(
    pipe: Connection,
    config: Config,
    run: str,
    outlines: Mapping[str | None, list[Array]],
    shared_state: SharedState,
    buffers: Mapping[str, FrameRingBuffer],
) -> None:
    os.nice(NICENESS)
    import cv2

    from edge.perception.overlay import paint_areas
    from edge.web.auth import get_token_path
    from edge.web.cab import CabPage

    def render_view(frame: Mapping[str, Any]) -> Image | None:
        metadata = FrameMetadata(**{**frame, "size": tuple(frame["size"])})
        buffer = buffers[metadata.camera]
        if (image_bgr := buffer.read(metadata)) is not None and not metadata.fault:
            paint_areas(image_bgr, buffer.read_areas(metadata))
        return image_bgr

    cv2.setNumThreads(1)
    with CabPage(config, run, outlines, shared_state.read_state, render_view, pipe.send) as page:
        address = page.address
        if page.url != address:  # the token itself stays out of the system's log
            address += f"?token=… (it is in {get_token_path(config)})"
        pipe.send(address)
        while True:
            page.sample_state()
            time.sleep(PUBLISH_INTERVAL_S)
