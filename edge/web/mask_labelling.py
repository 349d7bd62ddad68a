"""The HTTP interface of the mask editor."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from aiohttp import web
from pydantic import Field

from edge.arrays import Grid
from edge.datasets import label_files
from edge.datasets.image_identity import cache_until_modified
from edge.datasets.label_format import MAX_MASK_SIDE, LabelFileError
from edge.datasets.label_masks import BITS, MAX_BIT_MASK_VALUE, Channel, ImageKind, LabelStatus
from edge.errors import EdgeError
from edge.files.toml import StrictModel
from edge.imaging.reader import ImageReadError, find_images, read_image_size
from edge.inference.model import Model
from edge.perception.segmentation.label_figures import measure_label
from edge.perception.segmentation.prelabelling import get_mask_size
from edge.web.images import create_image_response
from edge.web.label_store import LabelState, LabelStore
from edge.web.server import PageServer, read_body

MAX_REQUEST_BYTES = 32_000_000


class ChangeRequest(StrictModel):
    name: str
    revision: str


class ResetRequest(ChangeRequest):
    kind: ImageKind


class SaveRequest(ResetRequest):
    status: LabelStatus
    labelled_channels: list[Channel]
    # The bit mask, run-length encoded row by row. A browser may recolour a PNG.
    values: list[Annotated[int, Field(ge=0, le=MAX_BIT_MASK_VALUE)]]
    lengths: list[Annotated[int, Field(ge=1, le=MAX_MASK_SIDE**2)]]


class MaskLabellingServer(PageServer):
    """Edit the labels of `source`, one image or a directory. Images are addressed by name."""

    def __init__(
        self, source: Path, model: Model, port: int, kind: ImageKind | None = None
    ) -> None:
        model.check_capabilities("label masks", "foliage")
        self._source = source
        self._store = LabelStore(model, kind)
        self._image_paths: dict[str, Path] = {}
        self._unreadable_paths: set[Path] = set()
        if not source.exists() or not self._scan_images():
            raise EdgeError(f"{source}: no images")
        routes = [
            web.get("/images", self._get_images),
            web.get("/image", self._get_image),
            web.get("/label", self._get_label),
            web.post("/label", self._save_label),
            web.post("/reset", self._reset_label),
            web.post("/{direction:undo|redo}", self._restore_label),
        ]
        super().__init__("masks", routes, "127.0.0.1", port, max_request_bytes=MAX_REQUEST_BYTES)

    async def _get_images(self, _: web.Request) -> web.Response:
        return web.json_response({"images": await asyncio.to_thread(self._scan_images)})

    async def _get_image(self, request: web.Request) -> web.Response:
        image_path = self._get_path(request.query.get("name", ""))
        return await asyncio.to_thread(create_image_response, image_path)

    async def _get_label(self, request: web.Request) -> web.Response:
        image_path = self._get_path(request.query.get("name", ""))
        try:
            response = await _respond_with_state(self._store.load_label, image_path)
        except ImageReadError:
            self._unreadable_paths.add(image_path)
            raise
        self._unreadable_paths.discard(image_path)
        return response

    async def _save_label(self, request: web.Request) -> web.Response:
        body = await read_body(request, SaveRequest)
        image_path = self._get_path(body.name)
        height, width = get_mask_size(image_path)
        if len(body.values) != len(body.lengths) or sum(body.lengths) != height * width:
            raise EdgeError(f"values and lengths must describe a mask of {width}×{height} pixels")
        bit_mask = np.repeat(np.array(body.values, np.uint8), body.lengths).reshape(height, width)
        channels = tuple(dict.fromkeys(body.labelled_channels))
        return await _respond_with_state(
            self._store.save_label,
            image_path,
            body.revision,
            body.kind,
            body.status,
            bit_mask,
            channels,
        )

    async def _reset_label(self, request: web.Request) -> web.Response:
        body = await read_body(request, ResetRequest)
        image_path = self._get_path(body.name)
        return await _respond_with_state(
            self._store.reset_label, image_path, body.revision, body.kind
        )

    async def _restore_label(self, request: web.Request) -> web.Response:
        body = await read_body(request, ChangeRequest)
        image_path = self._get_path(body.name)
        redo = request.match_info["direction"] == "redo"
        return await _respond_with_state(self._store.restore_label, image_path, body.revision, redo)

    def _get_path(self, name: str) -> Path:
        if name not in self._image_paths or not self._image_paths[name].is_file():
            raise EdgeError(f"{self._source} has no image {name!r}; reload the page")
        return self._image_paths[name]

    def _scan_images(self) -> list[dict[str, str]]:
        """Refresh the list of images, and return the name and status of each."""
        root = self._source if self._source.is_dir() else self._source.parent
        image_paths = [path for path in find_images([self._source]) if not _is_mask_image(path)]
        self._image_paths = {_get_display_name(path, root): path for path in image_paths}
        label_paths: dict[Path, Path] = {}
        for directory in {path.parent for path in image_paths}:
            label_paths |= label_files.match_label_files(directory)
        return [
            {"name": name, "status": self._get_status(path, label_paths.get(path))}
            for name, path in self._image_paths.items()
        ]

    def _get_status(self, image_path: Path, label_path: Path | None) -> str:
        try:
            _read_size_cached(image_path)
            if image_path not in self._unreadable_paths:
                return label_files.read_header(label_path).status if label_path else "new"
        except LabelFileError:
            return "draft"
        except (ImageReadError, OSError):
            pass
        return "unreadable"


_read_size_cached = cache_until_modified(read_image_size)


def _get_display_name(image_path: Path, root: Path) -> str:
    """Escape bytes that are not UTF-8, which JSON and URLs cannot carry."""
    return image_path.relative_to(root).as_posix().encode(errors="backslashreplace").decode()


def _is_mask_image(path: Path) -> bool:
    return path.parent.name == "masks" and (path.parent.parent / "images").is_dir()


async def _respond_with_state(
    get_state: Callable[..., LabelState], *arguments: Any
) -> web.Response:
    """Run `get_state(*arguments)` off the event loop, since it may run the model."""
    document = await asyncio.to_thread(lambda: _serialize_state(get_state(*arguments)))
    return web.json_response(document)


def _serialize_state(state: LabelState) -> dict[str, Any]:
    label = state.label
    values, lengths = _encode_runs(label.bit_mask)
    regions = [
        {
            "box": region.box,
            "severity_pct": region.figures.severity_pct,
            "canopy_cover": region.figures.canopy_cover,
            "has_model_figures": region.has_model_figures,
        }
        for region in measure_label(label)
    ]
    return {
        "revision": state.revision,
        "is_saved": state.is_saved,
        "can_undo": state.can_undo,
        "can_redo": state.can_redo,
        "notice": state.notice,
        "kind": label.kind,
        "status": label.status,
        "labelled_channels": label.labelled_channels,
        "regions": regions,
        "bits": BITS,
        "height": label.bit_mask.shape[0],
        "width": label.bit_mask.shape[1],
        "values": values,
        "lengths": lengths,
    }


def _encode_runs(bit_mask: Grid) -> tuple[list[int], list[int]]:
    pixels = bit_mask.ravel()
    starts = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1])
    return pixels[starts].tolist(), np.diff(starts, append=pixels.size).tolist()
