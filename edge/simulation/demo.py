"""Run the daemon, the embedded broker and the reference receiver on a synthetic row or a video."""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from edge.arrays import Image
from edge.camera.recordings import read_recorded_frames
from edge.config import GAP_COVER, Camera, Config, Direction, is_diseased
from edge.control.events import ClassEvidence
from edge.daemon.broker_process import find_free_port
from edge.daemon.loop import Daemon
from edge.errors import EdgeError
from edge.feed.receiver import Sprayer, SprayerState
from edge.field.entries import Entry
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import find_bundle
from edge.simulation.example import apply_example_product, create_example_config
from edge.simulation.plots import BarStrip, ImageStrip, Strip, plot_strips
from edge.simulation.video_drive import average_evidence
from edge.simulation.world import STEP_M, find_latest_indices
from edge.synthetic.rows import DRAWN_ROWS, RowLayout, SyntheticRow

ROW = RowLayout(15.0, gaps=((2.5, 5.5), (11.0, 12.5)), mildew=((7.5, 9.5),))
BROWSER_STARTUP_S = 2.0
CONNECT_TIMEOUT_S = 5.0
THUMBNAIL_HEIGHT = 150
THUMBNAIL_WIDTH = 160
# Orients a frame so that the row runs from left to right, with the first band at the top.
_ORIENTATION_BY_DIRECTION: dict[str, Callable[[Image], Image]] = {
    "left": lambda image: image,
    "right": lambda image: image[:, ::-1],
    "up": lambda image: image.swapaxes(0, 1),
    "down": lambda image: image.swapaxes(0, 1)[:, ::-1],
}


@dataclass(frozen=True)
class DemoOptions:
    source: Path | None = None
    bundle: Path | None = None
    crop: str = "grape"
    kmh: float = 5.4
    view_length_m: float = 1.0
    scene_moves: Direction = "left"
    port: int = 0  # of the cab page; 0 selects a free port
    log_dir: Path | None = None


@dataclass(frozen=True)
class DemoResult:
    frame_count: int
    dropped_frame_count: int
    metres_by_reason: dict[str, dict[str, float]]
    used_l: float
    uniform_l: float
    is_trained_on_synthetic_rows: bool
    figure: Figure

    @property
    def saved_pct(self) -> float:
        return 100 * (1 - self.used_l / self.uniform_l)


def run_demo(
    options: DemoOptions,
    on_state: Callable[[SprayerState], None] = lambda _: None,
    open_page: Callable[[str], object] | None = None,
) -> DemoResult:
    """Run the demo, and measure what the receiver applied as the nozzles passed the row.

    `on_state` receives the receiver's state after each log entry. `open_page` receives the cab
    page's URL before the first frame.
    """
    training_sets = find_bundle(options.bundle, options.crop).manifest.training_data
    evidence: list[ClassEvidence] = []
    timed_states: list[tuple[float, SprayerState]] = []

    def handle_entry(entry: Entry) -> None:
        if isinstance(entry, ClassEvidence):
            evidence.append(entry)
        on_state(receiver.spraying)

    with tempfile.TemporaryDirectory() as temporary_directory:
        config = _build_demo_config(options, Path(temporary_directory))
        camera = config.cameras[0]
        speed_m_s = options.kmh / 3.6
        if options.source is None:
            SyntheticRow(ROW).write_video(Path(camera.source), speed_m_s)
        receiver = Sprayer(
            config.device,
            config.mqtt,
            [lambda state: timed_states.append((time.monotonic(), state))],
            report=True,
        )
        daemon = Daemon(config, handle_entry)
        with daemon.open_services(), receiver:
            receiver.client.connected.wait(CONNECT_TIMEOUT_S)
            if (address := daemon.cab_address) and open_page:
                open_page(address)
                time.sleep(BROWSER_STARTUP_S)
            summary = daemon.run_loop()
        panorama, length_m = _build_panorama(camera, speed_m_s)

    # Distances count from the rear edge of the first frame.
    along_m = np.arange(0, length_m, STEP_M)
    passed_s = (along_m + camera.ahead_of_nozzles_m - camera.view_length_m / 2) / speed_m_s
    times_s = [at_s - daemon.origin_s for at_s, state in timed_states if state.sections]
    states = [state for _, state in timed_states if state.sections]
    assert config.rates is not None
    metres_by_reason = {}
    used_l = uniform_l = 0.0
    rate_strips = []
    for index, section in enumerate(config.sections):
        state_indices = find_latest_indices(times_s, passed_s - section.lag_s)
        set_points = [states[state_index].sections[index] for state_index in state_indices]
        rates_l_ha = np.array([set_point.rate_l_ha for set_point in set_points])
        reasons = [set_point.reason for set_point in set_points]
        metres_by_reason[section.name] = {
            reason: round(count * STEP_M, 1) for reason, count in Counter(reasons).items()
        }
        step_ha = STEP_M * config.get_served_width_m(section) / 10_000
        used_l += float(rates_l_ha.sum()) * step_ha
        uniform_l += config.rates.base_l_ha * len(along_m) * step_ha
        heights = rates_l_ha / config.rates.highest_l_ha
        rate_strips.append(BarStrip(section.name, heights, reasons))
    evidence_strips = _create_evidence_strips(config, evidence, len(along_m))
    rate_title = (
        f"Applied rate, 0 to {config.rates.highest_l_ha:g} L/ha: {used_l:.2f} L, against "
        f"{uniform_l:.2f} L at a uniform {config.rates.base_l_ha:g} L/ha"
    )
    strips_by_title: dict[str, Sequence[Strip]] = {
        "Camera frames": [ImageStrip("row", panorama)],
        "Predicted foliage cover, red where diseased": evidence_strips,
        rate_title: rate_strips,
    }
    training_set_names = [training_set.name for training_set in training_sets]
    return DemoResult(
        frame_count=summary.frames[camera.name],
        dropped_frame_count=summary.dropped[camera.name],
        metres_by_reason=metres_by_reason,
        used_l=used_l,
        uniform_l=uniform_l,
        is_trained_on_synthetic_rows=options.source is None and DRAWN_ROWS in training_set_names,
        figure=plot_strips(strips_by_title, length_m),
    )


def _build_demo_config(options: DemoOptions, temporary_directory: Path) -> Config:
    camera = {
        "source": str(
            options.source.absolute() if options.source else temporary_directory / "row.avi"
        ),
        "view_length_m": options.view_length_m,
        "ahead_of_nozzles_m": options.view_length_m / 2 + max(0.8, options.kmh / 3.6),
        "scene_moves": options.scene_moves,
    }
    config = create_example_config(
        camera,
        device="demo",
        crop=options.crop,
        bundle=options.bundle,
        log_dir=options.log_dir or temporary_directory,
        web={"port": options.port},
        mqtt={"embedded_port": find_free_port()},
        speed={"source": "fixed", "kmh": options.kmh},
    )
    return apply_example_product(config)


def _build_panorama(camera: Camera, speed_m_s: float) -> tuple[Image, float]:
    """Return the camera's frames stitched by distance, and the length of row that they show."""
    px_per_m = THUMBNAIL_WIDTH / camera.view_length_m
    thumbnails_by_left: dict[int, Image] = {}
    next_left = 0
    for at_s, frame in read_recorded_frames(Path(camera.source), camera.folder_fps):
        if isinstance(frame, Exception):
            continue
        last_left = round(at_s * speed_m_s * px_per_m)
        last_frame = frame
        if last_left >= next_left:
            thumbnails_by_left[last_left] = _create_thumbnail(camera, frame)
            next_left = last_left + THUMBNAIL_WIDTH // 4
    if not thumbnails_by_left:
        raise EdgeError(f"{camera.source}: no photo could be read")
    thumbnails_by_left[last_left] = _create_thumbnail(camera, last_frame)
    width = last_left + THUMBNAIL_WIDTH
    panorama = np.zeros((THUMBNAIL_HEIGHT, width, 3), np.uint8)
    for left, thumbnail in thumbnails_by_left.items():
        panorama[:, left : left + THUMBNAIL_WIDTH] = thumbnail
    return panorama, width / px_per_m


def _create_thumbnail(camera: Camera, image_bgr: Image) -> Image:
    upright = np.ascontiguousarray(_ORIENTATION_BY_DIRECTION[camera.scene_moves](image_bgr))
    return resize_antialiased(upright, (THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH))


def _create_evidence_strips(
    config: Config, evidence: list[ClassEvidence], step_count: int
) -> list[BarStrip]:
    strips = []
    mean_evidence = average_evidence(config, evidence, step_count)
    for section, section_evidence in zip(config.sections, mean_evidence, strict=True):
        cover, _, treated, untreated = section_evidence.T
        diseased = is_diseased(treated + untreated, cover, config.disease_pct)
        reasons = np.where(diseased, "disease", np.where(cover >= GAP_COVER, "clean", "no_canopy"))
        strips.append(BarStrip(section.name, cover, reasons.tolist()))
    return strips
