"""Check that a device can do its job, and say how to fix each fault."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property, partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

from edge.arrays import Image
from edge.bundle.manifest import STARTER_CROP_BY_TASK, InputSpec
from edge.camera.live import OPEN_TIMEOUT_S, read_live_frames
from edge.camera.recordings import read_recorded_frames
from edge.config import Camera, Config, is_live
from edge.control.commands import compute_flow_l_min
from edge.daemon import bundle_checks
from edge.daemon.broker_process import EmbeddedBroker
from edge.daemon.telemetry import MIN_VALID_TIME
from edge.daemon.worker_process import WorkerProcess
from edge.errors import EdgeError
from edge.feed.client import MqttClient
from edge.feed.messages import SpeedIn, build_topic
from edge.field.geodata.loading import load_field_maps
from edge.imaging.quality import detect_image_fault
from edge.imaging.transforms import resize_antialiased
from edge.inference.model import Model, find_bundle
from edge.perception.bands import check_bundle_compatibility
from edge.perception.refinement import load_second_stage
from edge.position.source import SpeedSource

RESPONSE_TIMEOUT_S = 3.0  # for a broker or a speed reading
CAMERA_TIMEOUT_S = OPEN_TIMEOUT_S + 10
CAMERA_FRAME_COUNT = 15  # enough for automatic exposure to settle
MAX_BLUR_PX = 4.0
MIN_FREE_GB = 1.0
SECOND_STAGE_FIX = "run `edge rollback`, or remove it with `edge export --second-stage none`"


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Literal["ok", "warning", "failed"]
    result: str
    fix: str | None = None

    def to_dict(self) -> dict[str, str | None]:
        """Return a line of `edge doctor --json`."""
        return {"check": self.name, "status": self.status, "found": self.result, "fix": self.fix}


def run_checks(config: Config) -> Iterator[CheckResult]:
    """Yield the result of each check. Nothing is published, so no valve moves."""
    vision = _VisionChecks(config)
    # Each entry has a name, a function, and the fix for an error that the function raises.
    checks: list[tuple[str, Callable[[], Iterator[CheckResult]], str]] = [
        ("bundle", vision.check_bundle, "check `bundle`, or run `edge rollback`"),
        ("runtime", vision.check_runtime, "see [inference] in docs/config.md, and docs/jetson.md"),
        *(
            (
                f"camera {camera.name}",
                partial(vision.check_camera, camera),
                "check the cable and `source`; stop the daemon, which holds a USB or CSI camera",
            )
            for camera in config.cameras
        ),
        ("bundle behaviour", vision.check_behaviour, "deploy another bundle"),
        ("second stage", vision.check_second_stage, SECOND_STAGE_FIX),
        (
            "broker",
            partial(_check_broker, config),
            "start the broker, and check [mqtt]'s url, login and certificates",
        ),
        (
            "position",
            partial(_check_position, config),
            "check [speed]'s address and baud, and the antenna's view of the sky",
        ),
        ("field", partial(_check_field, config), "correct the file that [field] names"),
        ("clock", _check_clock, ""),
        ("disk", partial(_check_disk, config), "point log_dir at a writable directory"),
        ("rates", partial(_check_rates, config), ""),
    ]
    for name, run_check, fix in checks:
        try:
            yield from run_check()
        except (EdgeError, OSError) as error:
            yield CheckResult(name, "failed", str(error), fix)


class _VisionChecks:
    """The checks that share the config's model and the cameras' frames."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._camera_samples: list[bundle_checks.FrameSample] = []
        self._is_compatible = False
        self._is_runnable = False

    @cached_property
    def _model(self) -> Model:
        bundle = find_bundle(self._config.bundle, self._config.crop)
        return bundle_checks.load_configured_model(bundle, self._config)

    @cached_property
    def _samples(self) -> list[bundle_checks.FrameSample]:
        """A drawn row first, then the cameras' views and the last drive."""
        synthetic = bundle_checks.draw_healthy_sample()
        drive = bundle_checks.read_drive_sample(self._config.log_dir)
        return [synthetic, *self._camera_samples, *([drive] if drive else [])]

    def check_bundle(self) -> Iterator[CheckResult]:
        model = self._model
        assert model.bundle is not None
        try:
            check_bundle_compatibility(model, self._config)
        except EdgeError as error:  # the bundle is intact, but the config does not match it
            fix = "correct `treats` or `crop` in the config, or deploy a bundle that matches them"
            yield CheckResult("bundle", "failed", str(error), fix)
        else:
            self._is_compatible = True
            yield CheckResult("bundle", "ok", f"{model.manifest.name}, {model.bundle.sha256[:12]}")

    def check_runtime(self) -> Iterator[CheckResult]:
        model = self._model
        model.network(model.manifest.inputs.frame)
        self._is_runnable = True
        summary = f"{model.precision} on {model.runtime}; the probes agree"
        if model.fallback_reason:
            fix = f'set inference.precision = "{model.precision}", so that no start repeats this'
            yield CheckResult("runtime", "warning", f"{summary}, but {model.fallback_reason}", fix)
        else:
            yield CheckResult("runtime", "ok", summary)

    def check_camera(self, camera: Camera) -> Iterator[CheckResult]:
        name = f"camera {camera.name}"
        worker = WorkerProcess(_sample_camera, camera)
        try:
            if not worker.pipe.poll(CAMERA_TIMEOUT_S):
                raise EdgeError(f"its driver gave no frame within {CAMERA_TIMEOUT_S:g} s")
            image_bgr, fps = worker.wait_for_reply()
        finally:
            worker.kill()
        height, width = image_bgr.shape[:2]
        input_size = self._get_inputs().get_frame_input_size(image_bgr.shape)
        if fault := detect_image_fault(resize_antialiased(image_bgr, input_size)):
            yield CheckResult(
                name, "failed", f"the picture is {fault}", "clean, focus and aim the lens"
            )
        else:
            self._camera_samples.append(bundle_checks.FrameSample(f"{name}'s view", [image_bgr]))
            yield CheckResult(name, "ok", f"{width}×{height} at {fps:.0f} frames a second")
        travel_axis = 1 if camera.scene_moves in ("left", "right") else 0
        camera_pixel_mm = 1000 * camera.view_length_m / image_bgr.shape[travel_axis]
        network_pixel_mm = 1000 * camera.view_length_m / input_size[travel_axis]
        scale = f"{camera_pixel_mm:.2f} mm per pixel; the network sees {network_pixel_mm:.2f}"
        yield CheckResult(f"{name} scale", "ok", scale)
        yield _check_blur(camera, fps, network_pixel_mm, self._config.speed.top_kmh)

    def check_behaviour(self) -> Iterator[CheckResult]:
        """Fail a bundle that runs correctly, but calls all foliage diseased."""
        if not (self._is_compatible and self._is_runnable):
            return
        model = self._model
        samples = self._samples
        percentages = bundle_checks.measure_diseased_foliage(model, self._config, samples)
        name = "bundle behaviour"
        if not percentages:
            yield CheckResult(
                name, "warning", "it finds no foliage", "aim a camera at the crop, and rerun"
            )
            return
        result = f"it {bundle_checks.describe_diseased_foliage(percentages)}"
        # A drawn vine says little about a model of another crop.
        has_relevant_sample = model.manifest.crop in STARTER_CROP_BY_TASK.values() or (
            percentages.keys() != {samples[0].description}
        )
        if not bundle_checks.is_all_foliage_diseased(percentages):
            yield CheckResult(name, "ok", result)
        elif has_relevant_sample:
            yield CheckResult(
                name, "failed", result, "run `edge rollback`, or deploy another bundle"
            )
        else:
            yield CheckResult(name, "warning", result, "aim a camera at healthy foliage, and rerun")

    def check_second_stage(self) -> Iterator[CheckResult]:
        if not (self._is_compatible and self._is_runnable):
            return
        assert self._model.bundle is not None
        second_model = load_second_stage(self._model.bundle, self._config.inference)
        if second_model is None:
            return
        faults = bundle_checks.find_second_stage_faults(
            self._model, second_model, self._config, self._samples
        )
        if description := "; ".join(faults):
            raise EdgeError(description)
        variant = f"{second_model.precision} on {second_model.runtime}"
        yield CheckResult("second stage", "ok", f"{second_model.manifest.name}, {variant}")

    def _get_inputs(self) -> InputSpec:
        try:
            return self._model.manifest.inputs
        except EdgeError:  # `check_bundle` has reported it
            return find_bundle(None, "grape").manifest.inputs


def _sample_camera(pipe: Connection, camera: Camera) -> None:
    """Send the last frame and the frame rate. Runs in a worker, since a driver can hang."""
    frames: list[tuple[float, Image]]
    if is_live(camera.source):
        live_frames = islice(read_live_frames(camera), CAMERA_FRAME_COUNT)
        frames = [(time.monotonic(), image_bgr) for image_bgr in live_frames]
    else:
        recorded_frames = read_recorded_frames(Path(camera.source), camera.folder_fps)
        frames = [
            (captured_s, frame)
            for captured_s, frame in islice(recorded_frames, CAMERA_FRAME_COUNT)
            if not isinstance(frame, Exception)
        ]
    if not frames:
        raise EdgeError(f"{camera.source}: no photo could be read")
    first_s, _ = frames[0]
    last_s, image_bgr = frames[-1]
    fps = (len(frames) - 1) / (last_s - first_s) if last_s > first_s else camera.folder_fps
    pipe.send((image_bgr, fps))


def _check_blur(camera: Camera, fps: float, pixel_mm: float, top_kmh: float) -> CheckResult:
    name = f"camera {camera.name} blur"
    speed_m_s = top_kmh / 3.6
    blur_mm = (camera.exposure_ms or 1000 / fps) * speed_m_s
    result = f"{blur_mm:.1f} mm, {blur_mm / pixel_mm:.1f} pixels at {top_kmh:g} km/h"
    if not camera.exposure_ms:
        result += ", at worst, since exposure is automatic"
    if blur_mm <= MAX_BLUR_PX * pixel_mm:
        return CheckResult(name, "ok", result)
    fix = f"expose for {MAX_BLUR_PX * pixel_mm / speed_m_s:.1f} ms or less (exposure_ms)"
    return CheckResult(name, "warning", result, fix)


def _check_broker(config: Config) -> Iterator[CheckResult]:
    address = "{}:{}".format(*config.mqtt.address)
    if config.mqtt.url is None:
        with closing(EmbeddedBroker(config.mqtt)) as broker:
            broker.wait_until_ready()
        yield CheckResult("broker", "ok", f"embedded, on {address}")
        return
    with closing(MqttClient(config.mqtt, "doctor")) as client:
        client.open()
        if not client.connected.wait(RESPONSE_TIMEOUT_S):
            raise EdgeError(f"{address}: {client.last_error or 'no answer'}")
    yield CheckResult("broker", "ok", address)


def _check_position(config: Config) -> Iterator[CheckResult]:
    speed = config.speed
    if speed.source == "fixed":
        yield CheckResult("position", "ok", f"fixed at {speed.kmh:g} km/h")
        return
    speeds_kmh: list[float] = []
    client = MqttClient(config.mqtt, "doctor")
    with closing(SpeedSource(speed)) as source, closing(client):
        if speed.source == "mqtt":
            speed_topic = build_topic(config.device, "in/speed")
            client.subscribe_to_topic(
                speed_topic, SpeedIn, lambda message: speeds_kmh.append(message.kmh)
            )
            client.open()
        deadline_s = time.monotonic() + RESPONSE_TIMEOUT_S
        while not speeds_kmh and time.monotonic() < deadline_s:
            time.sleep(0.05)
            speeds_kmh += [fix.kmh for _, fix in source.drain_fixes()]
    if not speeds_kmh:
        raise EdgeError(f"no speed from {speed.source}: {source.last_error or 'no usable message'}")
    yield CheckResult("position", "ok", f"{speeds_kmh[-1]:.1f} km/h from {speed.source}")


def _check_field(config: Config) -> Iterator[CheckResult]:
    for job_name in load_field_maps(config):
        yield CheckResult(
            f"field of {job_name}" if job_name else "field", "ok", "its files are valid"
        )


def _check_clock() -> Iterator[CheckResult]:
    now = datetime.now(timezone.utc)
    if now > MIN_VALID_TIME:
        yield CheckResult("clock", "ok", f"{now:%Y-%m-%d %H:%M} UTC")
    else:
        fix = "set it by NTP or from GNSS; spraying does not need it, but TLS and UTC stamps do"
        yield CheckResult("clock", "warning", f"not set: {now:%Y-%m-%d}", fix)


def _check_disk(config: Config) -> Iterator[CheckResult]:
    config.log_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=config.log_dir, buffering=0) as file:
        file.write(b"edge")
    free_gb = shutil.disk_usage(config.log_dir).free / 1e9
    result = f"{free_gb:.1f} GB free in {config.log_dir}"
    if free_gb >= MIN_FREE_GB:
        yield CheckResult("disk", "ok", result)
    else:
        yield CheckResult("disk", "warning", result, "move old field logs off the device")


def _check_rates(config: Config) -> Iterator[CheckResult]:
    if reason := config.observe_only_reason:
        yield CheckResult("commands", "warning", f"only observing: {reason}", "see docs/config.md")
    if config.rates is None:
        return
    base_l_ha = config.rates.base_l_ha
    for section in config.sections:
        name = f"jug test {section.name}"
        served_m = config.get_served_width_m(section)
        base_l_min = compute_flow_l_min(base_l_ha, config.speed.kmh, served_m)
        peak_l_min = compute_flow_l_min(config.rates.highest_l_ha, config.speed.top_kmh, served_m)
        result = f"{base_l_min:.2f} L/min for {base_l_ha:g} L/ha at {config.speed.kmh:g} km/h"
        if section.nozzle_l_min and peak_l_min > section.nozzle_l_min:
            fix = f"its highest rate at top speed needs {peak_l_min:.2f} L/min: fit larger nozzles"
            yield CheckResult(name, "warning", result, fix)
        else:
            yield CheckResult(name, "ok", result)
