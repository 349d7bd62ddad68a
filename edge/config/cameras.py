"""The config table of a camera, and the kinds of its source."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from edge.config.field_types import ANY_CASE, Name, get_config_directory
from edge.files.toml import StrictModel

Positive = Annotated[float, Field(gt=0)]
Gain = Annotated[float, Field(ge=0.25, le=4)]
Dimension = Annotated[int, Field(ge=64, le=4096)]
Direction = Literal["left", "right", "up", "down"]
FULL_HD_PIXEL_COUNT = 1920 * 1080
URL_PREFIX = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
URL_FRAGMENT = re.compile(r"^\W*(rtsp|rtmp|http)s?\s*([:;]|//)|[:;].*@|://", re.IGNORECASE)


def is_live(source: str) -> bool:
    """Return True for a device or a stream, and False for a video file or a directory."""
    return source.isdigit() or source.startswith("/dev/") or bool(URL_PREFIX.match(source))


def check_source(source: str, directory: Path = Path()) -> None:
    """Raise ValueError for a mistyped URL, without repeating it: it may contain a password.

    Args:
        directory: Where a relative path starts. The name of an existing file is never refused.
    """
    if is_live(source) or not URL_FRAGMENT.search(source) or (directory / source).exists():
        return
    raise ValueError(
        "is neither an existing file nor a valid URL; "
        "a stream looks like rtsp://USER:PASSWORD@HOST:PORT/PATH"
    )


class Camera(StrictModel):
    """A camera.

    A recording plays in real time, and the daemon exits once its end has passed the nozzles.
    """

    name: Name = Field(description="Used by sections, and in the `observation` topic.")
    source: str = Field(
        min_length=1,
        coerce_numbers_to_str=True,
        description="A device (preferably under `/dev/v4l/by-id`), `csi://0`, `rtsp://…`, a video "
        "file or a directory of photos.",
    )
    view_length_m: float = Field(ge=0.2, le=10, description="The length of row in one frame.")
    ahead_of_nozzles_m: float = Field(
        ge=0,
        le=30,
        description="From the nozzles to the middle of the frame. A distance too short for the "
        "speed and the lags is refused.",
    )
    scene_moves: Annotated[Direction, ANY_CASE] = Field(
        description="The direction in which the scene moves in the image while driving forward."
    )
    delay_s: float = Field(
        0.0, ge=0, le=3, description="The time from exposure to the frame's arrival."
    )
    folder_fps: float = Field(
        5.0, gt=0, le=120, description="The frame rate of a directory of photos."
    )
    resolution: tuple[Dimension, Dimension] = Field(
        (1280, 720),
        description="The width and height requested from a USB or CSI camera. Frames from any "
        "source are kept at up to 1920×1080 pixels, or at this size if it is larger.",
    )
    exposure_ms: float | None = Field(
        None, gt=0, le=100, description="USB and CSI only. Automatic by default."
    )
    gain: float | None = Field(
        None, ge=0, description="In the driver's units; USB and CSI only. Automatic by default."
    )
    white_balance_k: int | None = Field(
        None,
        ge=2000,
        le=10_000,
        description="USB and CSI only; CSI uses the nearest preset. Automatic by default.",
    )
    lens: tuple[Positive, Positive, float, float, float, float] | None = Field(
        None,
        description="From `edge calibrate --board`: fx, fy, cx and cy as fractions of the image "
        "size, then k1 and k2.",
    )
    colour_gains: tuple[Gain, Gain, Gain] | None = Field(
        None, description="From `edge calibrate --grey-card`: red, green and blue."
    )

    @property
    def max_pixel_count(self) -> int:
        """The size to which larger frames are reduced, for the second stage and for photos."""
        return max(math.prod(self.resolution), FULL_HD_PIXEL_COUNT)

    @model_validator(mode="after")
    def _check_sensor_settings(self) -> Camera:
        local = is_live(self.source) and ("://" not in self.source or self.source.startswith("csi"))
        if not local and (self.exposure_ms or self.gain is not None or self.white_balance_k):
            raise ValueError("exposure, gain and white balance can be set on USB and CSI only")
        return self

    @field_validator("source")
    @classmethod
    def _resolve_source(cls, source: str, info: ValidationInfo) -> str:
        directory = get_config_directory(info)
        check_source(source, directory)
        return source if is_live(source) else str(directory / Path(source).expanduser())
