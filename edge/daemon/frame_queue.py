"""Batch the frames that wait for the network, and drop those that would only add latency."""

from __future__ import annotations

from collections import Counter, deque
from itertools import chain

from edge.daemon.frame_buffer import FrameMetadata

BACKLOG_S = 0.1  # a frame may be this much older than its camera's newest, to absorb a stall


class FrameQueue:
    def __init__(self) -> None:
        self.waiting: deque[FrameMetadata] = deque()
        self.in_flight: deque[tuple[FrameMetadata, ...]] = deque()
        self.dropped: Counter[str] = Counter()  # by camera

    def enqueue_frame(self, frame: FrameMetadata) -> None:
        oldest_s = frame.captured_s - BACKLOG_S
        for queued in list(self.waiting):
            if queued.camera == frame.camera and queued.captured_s < oldest_s:
                self.waiting.remove(queued)
                self.dropped[frame.camera] += 1
        self.waiting.append(frame)

    def take_batch(self, max_batch: int) -> tuple[FrameMetadata, ...]:
        """Move the oldest frame, and the next ones of its size, to `in_flight`."""
        size = self.waiting[0].size
        batch = tuple(frame for frame in self.waiting if frame.size == size)[:max_batch]
        for frame in batch:
            self.waiting.remove(frame)
        self.in_flight.append(batch)
        return batch

    def has_frames(self, camera: str) -> bool:
        return any(frame.camera == camera for frame in chain(self.waiting, *self.in_flight))

    def requeue_in_flight(self) -> None:
        self.waiting = deque(chain(*self.in_flight, self.waiting))
        self.in_flight.clear()

    def drop_all(self) -> None:
        self.requeue_in_flight()
        self.dropped.update(frame.camera for frame in self.waiting)
        self.waiting.clear()
