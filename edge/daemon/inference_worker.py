"""The process that runs the network for all cameras."""

from __future__ import annotations

import select
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection

import cv2

from edge.arrays import Image, Size
from edge.config import Config
from edge.daemon.frame_buffer import FrameMetadata, FrameRingBuffer
from edge.daemon.shared_bundle import SharedBundle
from edge.perception.bands import BandEvidence
from edge.perception.pipeline import EvidenceExtractor


@dataclass(frozen=True)
class LoadNetwork:
    size: Size


@dataclass(frozen=True)
class InferBatch:
    frames: tuple[FrameMetadata, ...]  # all of one size


@dataclass(frozen=True)
class NetworkReady:
    """The network is loaded and has passed its probes for frames of this size."""

    size: Size
    runtime: str
    precision: str
    max_batch: int
    depth: int
    fallback_reason: str | None


@dataclass(frozen=True)
class FrameResult:
    frame: FrameMetadata
    evidence: BandEvidence | None  # None if the frame was unusable, or overwritten before inference


@dataclass(frozen=True)
class BatchDone:
    results: tuple[FrameResult, ...]


InferenceRequest = LoadNetwork | InferBatch
InferenceMessage = NetworkReady | BatchDone


class _InferenceServer:
    def __init__(
        self, config: Config, bundle: SharedBundle, buffers: Mapping[str, FrameRingBuffer]
    ) -> None:
        self._model = bundle.create_model()
        self._buffers = buffers
        self._extractors = {
            camera.name: EvidenceExtractor(self._model, config, camera) for camera in config.cameras
        }
        self.pending: deque[tuple[InferBatch, dict[FrameMetadata, Image]]] = deque()

    def load_network(self, size: Size) -> NetworkReady:
        model = self._model
        network = model.network(size)
        return NetworkReady(
            size=size,
            runtime=model.runtime,
            precision=model.precision,
            max_batch=network.max_batch,
            depth=network.depth,
            fallback_reason=model.fallback_reason,
        )

    def submit_batch(self, batch: InferBatch) -> None:
        images = {
            frame: image_bgr
            for frame in batch.frames
            if (image_bgr := self._buffers[frame.camera].read(frame)) is not None
        }
        if images:
            self._model.network(batch.frames[0].size).submit(list(images.values()))
        self.pending.append((batch, images))

    def collect_batch(self) -> BatchDone:
        batch, images = self.pending.popleft()
        all_outputs = self._model.network(batch.frames[0].size).collect() if images else []
        evidence = {}
        for (frame, image_bgr), outputs in zip(images.items(), all_outputs, strict=True):
            extractor = self._extractors[frame.camera]
            evidence[frame] = extractor.extract_evidence(frame.captured_s, image_bgr, outputs)
            self._buffers[frame.camera].write_maps(frame, extractor.compute_maps())
        return BatchDone(tuple(FrameResult(frame, evidence.get(frame)) for frame in batch.frames))

    def run_deferred_checks(self) -> None:
        for extractor in self._extractors.values():
            extractor.run_deferred_checks()


def serve_inference(
    pipe: Connection, config: Config, bundle: SharedBundle, buffers: Mapping[str, FrameRingBuffer]
) -> None:
    cv2.setNumThreads(1)  # a thread pool would compete with the network for the cores
    server = _InferenceServer(config, bundle, buffers)
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while True:
        # A GPU uploads the next batch while it runs this one, so requests come first.
        if server.pending and not poller.poll(0):
            pipe.send(server.collect_batch())
            server.run_deferred_checks()
            continue
        request: InferenceRequest = pipe.recv()
        match request:
            case LoadNetwork():
                pipe.send(server.load_network(request.size))
            case InferBatch():
                server.submit_batch(request)
