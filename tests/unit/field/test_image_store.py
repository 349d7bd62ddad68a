import shutil
import subprocess
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support.processes import require_program, wait_until

from edge.field import image_store
from edge.field.entries import FrameEntry, PhotoEntry
from edge.field.image_store import ImageStore
from edge.field.photo_masks import render_marked_photo
from edge.simulation.example import create_example_config

NOISE_BGR = np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)
EVIDENCE_PHOTO = PhotoEntry(0, "left", "evidence", "", 0)


def create_store(directory, quota_mb=2000):
    log = SimpleNamespace(path=directory / "000008.sqlite", append_entry=lambda *_: None)
    return ImageStore(create_example_config(log_dir=directory, log={"quota_mb": quota_mb}), log)


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(bytes(100_000))
    return [directory / name for name in names]


@pytest.fixture
def disk(monkeypatch):
    usage = SimpleNamespace(free=150_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(image_store, "DISK_CHECK_INTERVAL_S", 0.01)
    return usage


def test_low_disk_keeps_photos_and_reports_an_error(tmp_path, disk):
    photo, video = create_files(tmp_path, "7/evidence/000001.jpg", "7/video-1/000001.mjpeg")
    with create_store(tmp_path) as store:
        store.enqueue_image(EVIDENCE_PHOTO, NOISE_BGR)
    assert photo.exists()
    assert not video.exists()
    assert not (tmp_path / "000008").exists()
    assert "under 200 MB are free" in store.error


def test_store_resumes_when_disk_space_is_freed(tmp_path, disk):
    with create_store(tmp_path) as store:
        wait_until(lambda: store.error)
        disk.free = 10**9
        wait_until(lambda: store.error is None)
        name = store.enqueue_image(EVIDENCE_PHOTO, NOISE_BGR)
    assert (tmp_path / name).exists()


def test_failed_write_reports_an_error(tmp_path):
    (tmp_path / "000008").touch()
    with create_store(tmp_path) as store:
        store.enqueue_image(EVIDENCE_PHOTO, NOISE_BGR)
    assert "photos cannot be written" in store.error


def test_video_never_evicts_a_photo(tmp_path):
    [photo] = create_files(tmp_path, "7/evidence/000001.jpg")
    with create_store(tmp_path, quota_mb=0.3) as store:
        for _ in range(10):
            store.enqueue_image(FrameEntry(0, "left", 0, "", 0, 0), NOISE_BGR)
    assert photo.exists()


def test_quota_evicts_oldest_photos_and_spares_flags_logs_and_foreign_files(tmp_path):
    spared = create_files(tmp_path, "6/flag/000001.jpg", "7/evidence/mine.jpg", "000006.sqlite")
    with create_store(tmp_path, quota_mb=0.4) as store:
        names = [store.enqueue_image(EVIDENCE_PHOTO, NOISE_BGR) for _ in range(10)]
    kept = [(tmp_path / name).exists() for name in names]
    assert (kept[0], kept[-1], kept) == (False, True, sorted(kept))
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*/0*")) <= 400_000
    assert all(path.exists() for path in spared)


def test_photo_is_stored_unmarked_and_rendered_with_its_masks(tmp_path):
    masks = {name: np.zeros((128, 128), np.float32) for name in ("leaf", "treated", "untreated")}
    masks["treated"][:, :40] = 1
    masks["untreated"][:, -40:] = 1
    with create_store(tmp_path) as store:
        path = tmp_path / store.enqueue_image(
            EVIDENCE_PHOTO, np.zeros((240, 320, 3), np.uint8), masks
        )
    assert cv2.imread(str(path)).max() == 0
    marked_bgr = cv2.imdecode(np.frombuffer(render_marked_photo(path), np.uint8), cv2.IMREAD_COLOR)
    is_lit = (marked_bgr[120, [20, 160, 300]] > 100).tolist()
    assert is_lit == [[True, False, True], [False] * 3, [True, False, False]]  # magenta, blue


def test_ffmpeg_reads_every_frame_of_a_video_segment(tmp_path):
    with create_store(tmp_path) as store:
        names = [
            store.enqueue_image(FrameEntry(0, "left", 0, "", 0, 0), NOISE_BGR) for _ in range(3)
        ]
    options = "-v error -count_frames -show_entries stream=width,nb_read_frames -of csv=p=0"
    command = [require_program("ffprobe"), *options.split(), tmp_path / names[0]]
    assert subprocess.check_output(command, text=True).strip() == "320,3"
