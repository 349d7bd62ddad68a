"""Frame to command in one process: the daemon's own stages, one after the other."""

from __future__ import annotations

import time
from itertools import pairwise

from edge.arrays import Image
from edge.config import Config
from edge.control.controller import Controller
from edge.feed.publisher import FeedPublisher
from edge.field.entries import create_frame_evidence
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import Model
from edge.perception.bands import check_bundle_compatibility
from edge.perception.classification.classify import classify_leaf
from edge.perception.pipeline import EvidenceExtractor, FramePreprocessor

STAGES = ("prepare", "model", "read", "control", "publish")
FRAME_S = 1 / 30  # of driving between frames


class FramePipeline:
    def __init__(self, model: Model, config: Config, feed: FeedPublisher) -> None:
        check_bundle_compatibility(model, config)
        self._model = model
        self._feed = feed
        self._camera = config.cameras[0]
        self._preprocessor = FramePreprocessor(model.manifest.inputs, self._camera)
        self._extractor = EvidenceExtractor(model, config, self._camera)
        self._controller = Controller(config, "bench")
        self._now_s = 0.0

    def process_frame(self, image_bgr: Image) -> list[float]:
        """Return the seconds of each of STAGES. Every frame ends in a published command."""
        self._now_s += FRAME_S
        timestamps_s = [time.perf_counter()]
        fitted_bgr, _ = self._preprocessor.preprocess_frame(image_bgr)
        timestamps_s.append(time.perf_counter())
        outputs = self._model.network(fitted_bgr.shape[:2]).run(fitted_bgr)
        timestamps_s.append(time.perf_counter())
        evidence = self._extractor.extract_evidence(self._now_s, fitted_bgr, outputs)
        timestamps_s.append(time.perf_counter())
        now_s = self._now_s
        self._controller.handle_event(
            create_frame_evidence(now_s, self._camera.name, now_s, evidence)
        )
        command = self._controller.tick(now_s, force=True).command
        assert command is not None
        timestamps_s.append(time.perf_counter())
        self._feed.publish("command", command)
        timestamps_s.append(time.perf_counter())
        return [end - start for start, end in pairwise(timestamps_s)]

    def finish_frame(self) -> float:
        """Run the checks that the daemon leaves until after the command. Return their seconds."""
        started_s = time.perf_counter()
        self._extractor.run_deferred_checks()
        return time.perf_counter() - started_s


class PhotoPipeline:
    """Image to network outputs, for a bundle without the foliage mask that spraying needs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._size = model.manifest.inputs.photo

    def process_frame(self, image_bgr: Image) -> list[float]:
        timestamps_s = [time.perf_counter()]
        fitted_bgr = resize_antialiased(image_bgr, self._size)
        timestamps_s.append(time.perf_counter())
        outputs = self._model.network(self._size).run(fitted_bgr)
        timestamps_s.append(time.perf_counter())
        if self._model.head:
            classify_leaf(self._model, outputs)
        timestamps_s.append(time.perf_counter())
        return [*(end - start for start, end in pairwise(timestamps_s)), 0.0, 0.0]

    def finish_frame(self) -> float:
        return 0.0
