import numpy as np
import pytest

from edge.bundle.manifest import InputSpec
from edge.daemon.frame_buffer import SLOT_COUNT, FrameMetadata, FrameRingBuffer
from edge.daemon.frame_queue import FrameQueue
from edge.perception.cell_readers import FrameMaps
from edge.simulation.example import create_example_config

SIZE = (4, 6)


def create_frame(number, camera="left", size=SIZE):
    return FrameMetadata(camera, number, 1 + 0.04 * number, size, sequence=number)


def create_buffer(**camera_keys):
    [camera] = create_example_config(camera_keys).cameras
    return FrameRingBuffer(InputSpec(photo=SIZE, frame=SIZE, portrait_frame=SIZE[::-1]), camera)


@pytest.fixture
def buffer():
    return create_buffer()


def test_ring_buffer_returns_only_frames_that_are_not_overwritten(buffer):
    frames = [create_frame(number) for number in range(SLOT_COUNT + 2)]
    for frame in frames:
        buffer.write(frame, np.full((*SIZE, 3), frame.number, np.uint8))
    assert [buffer.read(frame) for frame in frames[:2]] == [None, None]
    assert [buffer.read(frame).max() for frame in frames[2:]] == list(range(2, SLOT_COUNT + 2))


@pytest.mark.parametrize(
    ("camera_keys", "size", "expected_size"),
    [
        ({}, (1080, 1920), (1080, 1920)),
        ({}, (1920, 1080), (1920, 1080)),
        ({}, (1440, 2560), (1080, 1920)),
        ({"resolution": (2560, 1440)}, (1440, 2560), (1440, 2560)),
    ],
)
def test_full_frame_is_kept_up_to_1080p_or_camera_resolution(camera_keys, size, expected_size):
    buffer = create_buffer(**camera_keys)
    assert buffer.read_full_frame(create_frame(0)) is None
    buffer.write_full_frame(create_frame(0), np.full((*size, 3), 7, np.uint8))
    assert np.array_equal(buffer.read_full_frame(create_frame(0)), np.full((*expected_size, 3), 7))


def test_faint_suspicion_survives_the_buffer(buffer):
    suspicion = np.float32([[0, 0.001, 0.01, 1]])
    buffer.write_maps(create_frame(0), FrameMaps(*[suspicion] * 3, np.zeros((1, 4), np.uint8)))
    assert buffer.read_maps(create_frame(0)).suspicion == pytest.approx(suspicion, rel=0.1)


def test_refined_frame_outlasts_its_slot(buffer):
    ones = np.ones(SIZE, np.float32)
    maps = FrameMaps(ones, ones, ones, np.zeros(SIZE, np.uint8))
    buffer.write_refined_frame(create_frame(0), np.full((*SIZE, 3), 7, np.uint8), maps)
    buffer.write_full_frame(create_frame(SLOT_COUNT), np.zeros((*SIZE, 3), np.uint8))
    image_bgr, areas = buffer.read_refined_frame(create_frame(0))
    assert image_bgr.min() == 7
    assert areas["untreated"].min() == 1
    assert buffer.read_refined_frame(create_frame(SLOT_COUNT)) is None


@pytest.mark.parametrize("shape", [(4, 6), (400, 600)])
def test_overlay_follows_the_product_without_new_maps(buffer, shape):
    class_indices = np.zeros(shape, np.uint8)
    class_indices[shape[0] // 2 :] = 1
    ones = np.ones(shape, np.float32)
    assert buffer.read_areas(create_frame(0)) == {}
    buffer.write_maps(create_frame(0), FrameMaps(ones, ones, ones, class_indices))
    for is_treated in ([True, False], [False, True]):
        buffer.set_treated_classes(is_treated)
        areas = buffer.read_areas(create_frame(0))
        assert areas["treated"][[0, -1], 0].tolist() == is_treated
        assert areas["untreated"][[-1, 0], 0].tolist() == is_treated


def test_queue_drops_stale_frames_of_same_camera_only():
    queue = FrameQueue()
    for frame in [create_frame(0, "right"), *map(create_frame, range(10))]:
        queue.enqueue_frame(frame)
    assert [frame.number for frame in queue.waiting] == [0, 7, 8, 9]
    assert queue.dropped == {"left": 7}


def test_batch_takes_oldest_frames_of_one_size():
    queue = FrameQueue()
    for camera, size in zip("abcd", [SIZE, SIZE[::-1], SIZE, SIZE], strict=True):
        queue.enqueue_frame(create_frame(0, camera, size))
    batches = ["".join(frame.camera for frame in queue.take_batch(2)) for _ in range(3)]
    assert batches == ["ac", "b", "d"]


def test_drop_all_counts_frames_in_flight():
    queue = FrameQueue()
    queue.enqueue_frame(create_frame(0))
    queue.take_batch(1)
    assert queue.has_frames("left")
    queue.drop_all()
    assert not queue.has_frames("left")
    assert queue.dropped == {"left": 1}
