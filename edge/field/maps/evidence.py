"""Cover and severity of each stretch, from the frame evidence and the verdicts in a log."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from edge.arrays import Array
from edge.config import GAP_COVER, THIN_COVER, Camera, Product
from edge.control.product import (
    EXAMINED_SYMPTOMS,
    FOLIAGE,
    TREATED,
    UNCERTAIN,
    UNTREATED,
    split_evidence,
)
from edge.field.entries import EVIDENCE, deserialize_classes
from edge.field.maps.timeline import DAMAGE_ERRORS, TimeSeries
from edge.field.recorded import FieldLogReader
from edge.perception.symptoms import AREA_DTYPE, Symptoms, get_record_dtype

BATCH_FRAMES = 500
MIN_FRAME_COUNT = 1.5  # two frames, less the slices of the last ones that fall outside
FRAME_KINDS = ("Sighting", "ClassEvidence")
_NO_CLASSES = msgspec.Raw(b"null")


@dataclass(frozen=True)
class CanopyMeasurements:
    """Each is (sections, stretches). NaN where unseen; the severities also without foliage."""

    cover: Array
    severity_pct: Array
    treatable_pct: Array


class _FrameHeader(msgspec.Struct, gc=False):
    camera: str
    captured_s: float
    shape: tuple[int, int, int] = msgspec.field(name="evidence")
    classes: msgspec.Raw = _NO_CLASSES


class _JobEntry(msgspec.Struct):
    job: str | None


def measure_canopy(
    log: FieldLogReader, distance_m: TimeSeries, edges_m: Array
) -> CanopyMeasurements:
    """Average the evidence of `log` over the stretches between `edges_m`."""
    config = log.config
    product = config.apply_job(log.job).product
    sums = {
        (camera.name, kind): _SliceSums(
            kind, camera, len(config.get_camera_sections(camera)), distance_m, edges_m
        )
        for camera in config.cameras
        for kind in (*FRAME_KINDS, "Verdict")
    }
    decode_header = msgspec.json.Decoder(_FrameHeader).decode
    rows = log.select_columns("kind, fields, evidence", *FRAME_KINDS, "Verdict", "JobChoice")
    with suppress(*DAMAGE_ERRORS):  # the timeline reports the damage
        for kind, text, blob in rows:
            if kind == "JobChoice":
                product = config.apply_job(msgspec.json.decode(text, type=_JobEntry).job).product
            else:
                header = decode_header(text)
                sums[header.camera, kind].add_frame(header, blob, product)
    measurements = np.full((3, len(config.sections), len(edges_m) - 1), np.nan, np.float32)
    for camera in config.cameras:
        indices = [config.sections.index(section) for section in config.get_camera_sections(camera)]
        frame_sums = np.add(*(sums[camera.name, kind].get_sums() for kind in FRAME_KINDS))
        verdict_sums = sums[camera.name, "Verdict"].get_sums()
        measurements[:, indices] = _compute_means(frame_sums, verdict_sums, np.diff(edges_m))
    return CanopyMeasurements(*measurements)


def _compute_means(frame_sums: Array, verdict_sums: Array, lengths_m: Array) -> list[Array]:
    """Return the cover, the severity and the treatable severity."""
    observed_m = frame_sums[0]
    is_observed = observed_m >= MIN_FRAME_COUNT * lengths_m
    cover, treated, untreated = frame_sums[1:] / np.where(is_observed, observed_m, np.nan)
    # Verdicts never overlap, so their sums are relative to the stretch itself.
    replaced, confirmed_treated, confirmed_untreated = verdict_sums[1:] / lengths_m.clip(min=1e-9)
    kept_fraction = (1 - replaced / (treated + untreated).clip(min=1e-9)).clip(min=0)
    treated = kept_fraction * treated + confirmed_treated
    diseased = treated + kept_fraction * untreated + confirmed_untreated
    # As in control, a speck on little foliage is not a high severity.
    area = np.where(cover >= GAP_COVER, np.maximum(cover, THIN_COVER), np.nan)
    return [cover, (100 * diseased / area).clip(max=100), (100 * treated / area).clip(max=100)]


class _SliceSums:
    """Sums the slices of one camera's rows of one `kind` by stretch, in batches of frames."""

    def __init__(
        self, kind: str, camera: Camera, section_count: int, distance_m: TimeSeries, edges_m: Array
    ) -> None:
        self._kind = kind
        self._camera = camera
        self._distance_m = distance_m
        self._edges_m = edges_m
        self._shape = (0, 0, 0)
        self._classes = _NO_CLASSES
        self._product = Product()
        self._times_s: list[float] = []
        self._blobs: list[bytes] = []
        # One more bin at each end takes the slices outside the drive.
        self._sums = np.zeros((4, section_count, len(edges_m) + 1))

    def add_frame(self, header: _FrameHeader, blob: bytes, product: Product) -> None:
        has_new_classes = header.classes != self._classes and header.classes != _NO_CLASSES
        has_changed = has_new_classes or header.shape != self._shape or product is not self._product
        if has_changed or len(self._blobs) >= BATCH_FRAMES:
            self._flush_batch()
            self._shape = header.shape
            self._product = product
            self._classes = header.classes if has_new_classes else self._classes
        self._blobs.append(blob)
        self._times_s.append(header.captured_s)

    def get_sums(self) -> Array:
        """Return four integrals over distance, each as sections × stretches.

        They are of 1; of the cover, or for verdicts the first stage's symptoms that they replace;
        of treated disease; and of untreated disease.
        """
        with suppress(*DAMAGE_ERRORS):
            self._flush_batch()
        return self._sums[..., 1:-1]

    def _decode_blobs(self, blobs: list[bytes]) -> Array:
        """Return frames × sections × slices × the channels of `FrameEvidence.evidence`."""
        shape = (len(blobs), *self._shape)
        if self._kind == "Sighting":
            return np.frombuffer(b"".join(blobs), EVIDENCE).reshape(shape)
        canopy_size = AREA_DTYPE.itemsize * math.prod(self._shape)
        canopy_bytes = b"".join([blob[:canopy_size] for blob in blobs])
        canopy = np.frombuffer(canopy_bytes, AREA_DTYPE).reshape(shape)
        symptoms = None
        slice_offsets: Array | int = 0
        if record_bytes := b"".join([blob[canopy_size:] for blob in blobs]):
            classes = deserialize_classes(msgspec.json.decode(self._classes))
            records = np.frombuffer(record_bytes, get_record_dtype(len(classes.names)))
            symptoms = Symptoms(classes, records)
            record_counts = (np.fromiter(map(len, blobs), int) - canopy_size) // records.itemsize
            slice_offsets = np.repeat(np.arange(len(blobs)) * math.prod(shape[1:3]), record_counts)
        evidence = split_evidence(canopy, symptoms, self._product, slice_offsets)
        if self._kind == "Verdict":
            uncertain_fraction = evidence[..., UNCERTAIN] / evidence[..., FOLIAGE].clip(min=1e-9)
            certain_fraction = (1 - uncertain_fraction).clip(min=0)
            evidence[..., FOLIAGE] = certain_fraction * canopy[..., EXAMINED_SYMPTOMS]
        return evidence

    def _flush_batch(self) -> None:
        times_s = self._times_s
        self._times_s = []
        blobs = self._blobs
        self._blobs = []
        if not times_s or not self._sums.size:
            return
        evidence = self._decode_blobs(blobs)
        slice_count = self._shape[1]
        slice_m = self._camera.view_length_m / slice_count
        offsets_m = (np.arange(slice_count) - (slice_count - 1) / 2) * slice_m
        centres_m = self._distance_m.interpolate_values(times_s) + self._camera.ahead_of_nozzles_m
        positions_m = (centres_m[:, None] + offsets_m).ravel()
        first, last = np.searchsorted(self._edges_m, [positions_m.min(), positions_m.max()])
        bins = first + np.searchsorted(self._edges_m[first : last + 1], positions_m, "right")
        # Neighbouring slices mostly share a stretch, so each such group is summed first.
        starts = np.flatnonzero(np.diff(bins, prepend=-1))
        group_sizes = np.diff(starts, append=len(bins))
        for section, section_sums in enumerate(self._sums.swapaxes(0, 1)):
            groups = np.add.reduceat(evidence[:, section].reshape(len(bins), -1), starts)
            is_finite = np.isfinite(groups).all(axis=1)
            group_bins = bins[starts[is_finite]]
            areas = groups[is_finite].T[[FOLIAGE, TREATED, UNTREATED]].astype(float)
            for sums, values in zip(section_sums, [group_sizes[is_finite], *areas], strict=True):
                np.add.at(sums, group_bins, values * slice_m)
