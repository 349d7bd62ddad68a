"""The process that runs the second stage for all cameras, on time that no other process needs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import cv2

from edge.config import Config
from edge.daemon.frame_buffer import FrameMetadata, FrameRingBuffer
from edge.daemon.shared_bundle import SharedBundle
from edge.perception.refinement import Refinement, Refiner


@dataclass(frozen=True)
class RefineFrame:
    """`rear_m` and `earliest_m` are as in `Refiner.refine_view`."""

    frame: FrameMetadata
    rear_m: float
    earliest_m: float


@dataclass(frozen=True)
class SecondStageReady:
    precision: str


@dataclass(frozen=True)
class FrameRefined:
    frame: FrameMetadata
    refinement: Refinement | None  # None if nothing was suspect, or the frame was overwritten


SecondStageMessage = SecondStageReady | FrameRefined


def serve_second_stage(
    pipe: Connection, config: Config, bundle: SharedBundle, buffers: Mapping[str, FrameRingBuffer]
) -> None:
    cv2.setNumThreads(1)
    model = bundle.create_second_stage()
    assert model is not None
    network = model.network(model.manifest.inputs.photo)
    refiners = {camera.name: Refiner(model, config, camera) for camera in config.cameras}
    _use_idle_scheduling()
    pipe.send(SecondStageReady(model.precision))
    while True:
        request: RefineFrame = pipe.recv()
        frame = request.frame
        buffer = buffers[frame.camera]
        refinement = None
        maps = buffer.read_maps(frame)
        image_bgr = buffer.read_full_frame(frame)
        if maps is not None and image_bgr is not None:
            refiner = refiners[frame.camera]
            refinement = refiner.refine_view(
                image_bgr, maps, request.rear_m, request.earliest_m, network.max_batch
            )
            if refinement and refinement.finding:
                buffer.write_refined_frame(frame, image_bgr, refiner.merge_maps(bundle.manifest))
        pipe.send(FrameRefined(frame, refinement))


def _use_idle_scheduling() -> None:
    """Let any other thread preempt this process's threads at once, the runtime's pool included."""
    for thread_path in Path("/proc/self/task").iterdir():
        os.sched_setscheduler(int(thread_path.name), os.SCHED_IDLE, os.sched_param(0))
