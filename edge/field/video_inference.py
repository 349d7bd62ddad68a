"""Runs a bundle on the video that was recorded with a field log."""

from __future__ import annotations

from pathlib import Path

from edge.bundle.reader import Bundle
from edge.config import Config
from edge.control.events import ClassEvidence, FrameEvidence, SecondStageVerdict
from edge.errors import EdgeError
from edge.field.entries import BundleSwap, FrameEntry, create_frame_evidence
from edge.field.recorded import FieldLogReader
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import find_bundle, load_model
from edge.perception.bands import check_bundle_compatibility
from edge.perception.pipeline import EvidenceExtractor


def is_logged_bundle(log: FieldLogReader, bundle: Bundle) -> bool:
    """Return whether `bundle` ran during the whole of `log`, so that its verdicts are logged."""
    swaps = (entry for _, entry in log.iter_entries("BundleSwap") if isinstance(entry, BundleSwap))
    return {log.metadata["bundle_sha256"], *(swap.sha256 for swap in swaps)} == {bundle.sha256}


class VideoInference:
    def __init__(self, log: FieldLogReader, bundle_path: Path | None, config: Config) -> None:
        self._log = log
        self._model = load_model(find_bundle(bundle_path, log.config.crop))
        check_bundle_compatibility(self._model, config)
        bundle = self._model.bundle
        self._is_logged_bundle = bundle is not None and is_logged_bundle(log, bundle)
        self._inferred_frames: set[tuple[str, float]] = set()
        frames = (entry for _, entry in log.iter_entries("Frame") if isinstance(entry, FrameEntry))
        self._frames = {(frame.camera, frame.captured_s): frame for frame in frames}
        if not any(map(log.find_file, {frame.file for frame in self._frames.values()})):
            raise EdgeError(
                f"{log.path}: another bundle, or another product for a log of version 1 or 2, "
                "needs the run's video, and there is none beside the log; "
                "record it with `video = true` under [log]"
            )
        self._extractors = {
            camera.name: EvidenceExtractor(self._model, config, camera) for camera in config.cameras
        }

    def is_verdict_valid(self, verdict: SecondStageVerdict) -> bool:
        """Return whether this bundle gave the logged `verdict`, on a frame that is in the video.

        No other verdict can be computed, since the video lacks the full-resolution pixels.
        """
        frame_key = (verdict.camera, verdict.captured_s)
        return self._is_logged_bundle and frame_key in self._inferred_frames

    def infer_again(self, logged: ClassEvidence | FrameEvidence) -> ClassEvidence | None:
        """Return the new evidence of the frame behind `logged`, or None if it was not recorded."""
        frame = self._frames.get((logged.camera, logged.captured_s))
        if frame is None or (image_bgr := self._log.read_frame(frame)) is None:
            return None
        self._inferred_frames.add((logged.camera, logged.captured_s))
        # Recorded frames are already corrected for the lens and the colour cast.
        resized_bgr = resize_antialiased(
            image_bgr, self._model.manifest.inputs.get_frame_input_size(image_bgr.shape)
        )
        evidence = self._extractors[logged.camera].process_frame(logged.captured_s, resized_bgr)
        return create_frame_evidence(logged.at_s, logged.camera, logged.captured_s, evidence)
