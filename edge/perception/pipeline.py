"""The one path from a decoded frame to evidence, for the daemon, the benchmarks and replay."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from edge.arrays import Array, Grid, Image
from edge.bundle.manifest import InputSpec
from edge.config import Camera, Config
from edge.imaging.quality import detect_image_fault
from edge.imaging.transforms import resize_antialiased
from edge.inference.backend import ModelOutputs
from edge.inference.model import Model
from edge.perception.band_weights import BandLayout
from edge.perception.bands import BandEvidence
from edge.perception.camera_reports import FROZEN, STATIC
from edge.perception.cell_readers import BandFinding, FrameMaps, create_cell_reader
from edge.perception.undistort import undistort_image
from edge.perception.view_monitor import ViewMonitor, ViewReport

MIN_ACTIVE_FRACTION = 0.5  # of a band; less means mud, or a camera aimed past the canopy
MIN_GAP_M = 0.3  # a narrower gap lies within the margins, so it shuts no valve
MAX_REPORT_AGE_S = 0.25  # of a view report that stands in for the next frame's
FAULT_MEMORY_S = 2.0  # after an appearance fault, every frame waits for its own report


class FramePreprocessor:
    """Prepares one camera's consecutive frames for the network."""

    def __init__(self, inputs: InputSpec, camera: Camera) -> None:
        self._inputs = inputs
        self._camera = camera
        self._previous_rows: Image = np.empty(0)
        self.changed_fraction = 0.0  # of the pixel values, between the last two frames

    def preprocess_frame(self, image_bgr: Image) -> tuple[Image, str | None]:
        """Return the frame at the network's input size, and why it is unusable, if it is."""
        size = self._inputs.get_frame_input_size(image_bgr.shape)
        fitted_bgr = undistort_image(self._camera, resize_antialiased(image_bgr, size))
        rows = fitted_bgr[::16]
        is_comparable = rows.shape == self._previous_rows.shape
        changed_count = (
            np.count_nonzero(rows != self._previous_rows) if is_comparable else rows.size
        )
        self.changed_fraction = changed_count / rows.size
        self._previous_rows = rows
        if fault := detect_image_fault(fitted_bgr):
            return fitted_bgr, f"the picture is {fault}"
        return fitted_bgr, None if changed_count else FROZEN


class _PendingFrame(NamedTuple):
    """The arguments of `ViewMonitor.inspect_frame`."""

    captured_s: float
    image_bgr: Image
    foliage: Grid
    has_gap: bool


class EvidenceExtractor:
    """Combines the network's outputs for one camera with independent checks of its view.

    A frame with a gap, which could shut a valve, is checked before its evidence is returned. Any
    other frame normally gets the previous frame's report, so that its own checks delay no command.
    """

    def __init__(self, model: Model, config: Config, camera: Camera) -> None:
        self._model = model
        self._camera = camera
        self._view_monitor = ViewMonitor(camera.scene_moves)
        self._reader = create_cell_reader(model)
        self._layout = BandLayout.from_camera(config, camera)
        self._gap_cover = config.control.gap_cover
        self._cells: Grid = np.empty(0)
        self._has_appearance_fault = False
        self._pending_frame: _PendingFrame | None = None
        self._report: ViewReport | None = None
        self._report_s = -math.inf
        self._fault_s = -math.inf
        self._has_unreported_cut = False

    def process_frame(self, captured_s: float, fitted_bgr: Image) -> BandEvidence:
        """Run the network on a frame from FramePreprocessor, and extract its evidence."""
        outputs = self._model.network(fitted_bgr.shape[:2]).run(fitted_bgr)
        return self.extract_evidence(captured_s, fitted_bgr, outputs)

    def extract_evidence(
        self, captured_s: float, fitted_bgr: Image, outputs: ModelOutputs
    ) -> BandEvidence:
        """Return the evidence of `outputs`, which the network gave for `fitted_bgr`."""
        cells = self._cells = self._reader.read_cells(outputs)
        layout = self._reader.select_layout(self._layout, cells)
        canopy, symptoms = self._reader.average_cells(cells, layout)
        findings = self._reader.summarize_bands(cells, layout)
        cover = canopy[..., 0]
        uncertainty = canopy[..., 1]  # a writable view
        is_gap = cover < self._gap_cover
        frame = _PendingFrame(captured_s, fitted_bgr, cells[0], self._has_wide_gap(is_gap))
        report = self._get_view_report(frame)
        if frame.has_gap and report.unrecognised is not None:
            uncertainty[is_gap] = layout.average_planes(report.unrecognised)[is_gap]
        self._has_appearance_fault = report.appearance_fault is not None
        view_faults: tuple[str | None, ...]
        if report.appearance_fault:
            # Symptoms are recognised by colour and detail, so all of this foliage is uncertain.
            np.maximum(uncertainty, cover, out=uncertainty)
            symptoms = None
            findings = tuple(BandFinding("unsure", finding.cover) for finding in findings)
            view_faults = (report.appearance_fault,) * len(cover)
        else:
            activity = layout.average_bands(report.activity).tolist()
            view_faults = tuple(
                STATIC if fraction < MIN_ACTIVE_FRACTION else None for fraction in activity
            )
        is_scene_cut = self._has_unreported_cut
        self._has_unreported_cut = False
        return BandEvidence(canopy, symptoms, findings, view_faults, is_scene_cut)

    def run_deferred_checks(self) -> None:
        """Check the last frame's view now. Otherwise the next `extract_evidence` does it."""
        if (frame := self._pending_frame) is None:
            return
        self._pending_frame = None
        self._report = self._view_monitor.inspect_frame(*frame)
        self._report_s = frame.captured_s
        self._has_unreported_cut |= self._report.is_scene_cut
        if self._report.appearance_fault:
            self._fault_s = frame.captured_s

    def compute_maps(self) -> FrameMaps:
        """Return the maps of the last frame. A poor view has nothing for the second stage."""
        maps = self._reader.compute_maps(self._cells)
        if self._has_appearance_fault:
            return maps._replace(suspicion=np.zeros_like(maps.suspicion))
        return maps

    def _get_view_report(self, frame: _PendingFrame) -> ViewReport:
        self.run_deferred_checks()
        self._pending_frame = frame
        is_report_fresh = 0 <= frame.captured_s - self._report_s <= MAX_REPORT_AGE_S
        has_recent_fault = frame.captured_s - self._fault_s <= FAULT_MEMORY_S
        if frame.has_gap or has_recent_fault or not is_report_fresh:
            self.run_deferred_checks()
        assert self._report is not None
        return self._report

    def _has_wide_gap(self, is_gap: Array) -> bool:
        view_fraction = min(MIN_GAP_M / self._camera.view_length_m, 0.5)
        slice_count = max(int(view_fraction * is_gap.shape[1]), 1)
        return any(b"\1" * slice_count in band.tobytes() for band in is_gap)
