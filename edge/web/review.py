"""The HTTP interface of the page that reviews a drive."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import CancelledError
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
from aiohttp import web

from edge.arrays import Image
from edge.errors import EdgeError
from edge.field.drive_timeline import DriveTimeline, SectionChange
from edge.field.frame_proposals import FrameSet, propose_frames
from edge.field.log_images import LogImage
from edge.files.toml import StrictModel
from edge.inference.model import Model
from edge.perception import jobs, overlay
from edge.position.plane import TangentPlane
from edge.web.images import create_jpeg_response
from edge.web.server import PageServer, read_body

MAX_TRACK_POINTS = 5000
MAX_IMAGE_AGE_S = 1.0  # an image further than this from a moment does not show that moment


class MomentRequest(StrictModel):
    camera: str
    at_s: float
    step: Literal[-1, 0, 1] = 0


class MembershipRequest(StrictModel):
    name: str
    is_in_set: bool


class ReviewServer(PageServer):
    """Show `timeline` with the overlays of `model`, and compute proposals in the background."""

    def __init__(
        self,
        timeline: DriveTimeline,
        model: Model,
        large_model: Model | None,
        frame_set: FrameSet,
        proposal_count: int,
        port: int,
    ) -> None:
        self._timeline = timeline
        self._model = model
        self._frame_set = frame_set
        self._images = {image.name: image for image in timeline.images}
        self._plane: TangentPlane | None = None
        if timeline.fixes:
            self._plane = TangentPlane(timeline.fixes[0].lat, timeline.fixes[0].lon)
        self._proposals: list[dict[str, Any]] = []
        self._proposal_progress = 0.0
        self._proposal_error: str | None = None
        self._is_stopping = threading.Event()
        self._proposal_thread = threading.Thread(
            target=self._compute_proposals, args=(large_model, proposal_count)
        )
        routes = [
            web.get("/drive", self._get_drive),
            web.post("/moment", self._get_moment),
            web.get("/image", self._get_image),
            web.get("/selection", self._get_selection),
            web.post("/selection", self._update_selection),
        ]
        super().__init__("review", routes, "127.0.0.1", port)

    def __enter__(self) -> Any:
        self._proposal_thread.start()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        self._is_stopping.set()
        super().__exit__(*exception)
        self._proposal_thread.join()

    def _compute_proposals(self, large_model: Model | None, count: int) -> None:
        def report_progress(fraction: float) -> None:
            if self._is_stopping.is_set():
                raise CancelledError
            self._proposal_progress = fraction

        names = self._frame_set.list_names()
        positions = self._timeline.compute_view_positions()
        try:
            reasons = propose_frames(
                positions, self._model, large_model, count, names, report_progress
            )
            self._proposals = [
                _describe_image(image) | {"reason": reasons[image]}
                for image in sorted(reasons, key=lambda image: image.captured_s)
            ]
        except CancelledError:
            pass
        except EdgeError as error:
            self._proposal_error = str(error)
        finally:
            self._proposal_progress = 1.0

    async def _get_drive(self, _: web.Request) -> web.Response:
        timeline = self._timeline
        fixes = timeline.fixes[:: 1 + len(timeline.fixes) // MAX_TRACK_POINTS]
        track = []
        if self._plane:
            times_s, lats, lons = np.array(fixes).T
            track = np.column_stack([times_s, *self._plane.to_metres(lats, lons)]).round(2).tolist()
        image_seconds = sorted({int(image.captured_s) for image in timeline.images})
        document = {
            "duration_s": timeline.duration_s,
            "bundle": self._model.manifest.name,
            "cameras": [camera.name for camera in timeline.config.cameras],
            "sections": [
                {"name": name, "changes": changes} for name, changes in timeline.changes.items()
            ],
            "marks": [asdict(mark) for mark in timeline.marks],
            "image_seconds": image_seconds,
            "track": track,
            "set_directory": self._frame_set.directory.absolute().name,
        }
        return web.json_response(document)

    async def _get_moment(self, request: web.Request) -> web.Response:
        body = await read_body(request, MomentRequest)
        timeline = self._timeline
        if body.camera not in (camera.name for camera in timeline.config.cameras):
            raise EdgeError(f"the drive has no camera {body.camera!r}")
        image = timeline.find_image(body.camera, body.at_s, body.step)
        image = image or timeline.find_image(body.camera, body.at_s)
        at_s = image.captured_s if image and body.step else body.at_s
        if image and abs(image.captured_s - at_s) > MAX_IMAGE_AGE_S:
            image = None
        sections = []
        for section in timeline.config.sections:
            view_change = None
            if section.camera == body.camera:
                view_s = image.captured_s if image else at_s
                view_change = timeline.get_change_for_view(section, view_s)
            description = {
                "name": section.name,
                "now": _describe_change(timeline.get_change(section, at_s)),
                "view": _describe_change(view_change),
            }
            sections.append(description)
        position = None
        if self._plane and (fix := timeline.get_fix(at_s)):
            east_m, north_m = map(float, self._plane.to_metres(fix.lat, fix.lon))
            position = {"lat": fix.lat, "lon": fix.lon, "east_m": east_m, "north_m": north_m}
        document = {
            "at_s": at_s,
            "camera": body.camera,
            "distance_m": timeline.get_distance_m(at_s),
            "image": _describe_image(image) if image else None,
            "sections": sections,
            "position": position,
        }
        return web.json_response(document)

    async def _get_image(self, request: web.Request) -> web.Response:
        image = self._find_image(request.query.get("name", ""))
        if "overlay" not in request.query:
            return web.Response(body=image.read_jpeg(), content_type="image/jpeg")
        return create_jpeg_response(await asyncio.to_thread(self._draw_overlay, image))

    async def _get_selection(self, _: web.Request) -> web.Response:
        progress = self._proposal_progress  # read first: the proposals are complete once it is 1
        images = [self._images[name] for name in self._frame_set.list_names() & self._images.keys()]
        document = {
            "progress": progress,
            "error": self._proposal_error,
            "proposals": self._proposals,
            "added": [_describe_image(image) for image in images],
        }
        return web.json_response(document)

    async def _update_selection(self, request: web.Request) -> web.Response:
        body = await read_body(request, MembershipRequest)
        change = self._frame_set.add_image if body.is_in_set else self._frame_set.remove_image
        await asyncio.to_thread(change, self._find_image(body.name))
        return await self._get_selection(request)

    def _find_image(self, name: str) -> LogImage:
        if name not in self._images:
            raise EdgeError(f"the drive has no image {name!r}; reload the page")
        return self._images[name]

    def _draw_overlay(self, image: LogImage) -> Image:
        image_bgr = image.read_image()
        is_classifier = self._model.manifest.task == "classification"
        job: jobs.PredictionJob[Any] = (
            jobs.create_canopy_diagnosis_job() if is_classifier else jobs.GRADE_CANOPY
        )
        return overlay.draw_overlay(image_bgr, job.predict_image(self._model, image_bgr))


def _describe_image(image: LogImage) -> dict[str, Any]:
    return {"name": image.name, "camera": image.camera, "at_s": image.captured_s}


def _describe_change(change: SectionChange | None) -> dict[str, Any] | None:
    return {"reason": change.reason, "rate_l_ha": change.rate_l_ha} if change else None
