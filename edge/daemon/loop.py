"""The daemon's main loop: receive events, tick control, publish. It never waits for a frame."""

from __future__ import annotations

import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path

from edge.config import RATE_THRESHOLD_KEYS, Config
from edge.control.commands import ActiveFaults, Alert, AlertKind, Command
from edge.control.controller import Controller
from edge.control.events import Event, JobChanged, ModeChanged, SpeedReading
from edge.control.state import ControlState
from edge.daemon.broker_process import EmbeddedBroker
from edge.daemon.cab import CabProcess
from edge.daemon.cab_state import CabStateBuilder
from edge.daemon.shared_bundle import SharedBundle
from edge.daemon.snapshots import SnapshotSelector
from edge.daemon.systemd import notify_systemd
from edge.daemon.telemetry import HEALTH_INTERVAL_S, Telemetry, WallClockMonitor
from edge.daemon.vision import VisionPipeline, VisionUpdate
from edge.errors import EdgeError
from edge.feed.publisher import FeedPublisher
from edge.field.entries import BundleSwap, Entry, IdleTick, OperatorFlag, Shutdown
from edge.field.geodata.loading import load_field_maps
from edge.field.geodata.storage import serialize_field_maps
from edge.field.image_store import ImageStore
from edge.field.log import FieldLog
from edge.field.operator_state import OperatorState, OperatorStateStore
from edge.position.source import SpeedSource

CONNECT_TIMEOUT_S = 1.5  # how long a recording waits for the broker before it plays anyway
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSummary:
    frames: Mapping[str, int]
    dropped: Mapping[str, int]
    skipped: Mapping[str, int]


class Daemon:
    """One run of the daemon.

    Args:
        listener: Called with every event, command and alert.
        job: Replaces the job that the operator last selected.
        deploy_path: Watched for a new bundle if `config` names none.
    """

    def __init__(
        self,
        config: Config,
        listener: Callable[[Entry], None] = lambda _: None,
        job: str | None = None,
        deploy_path: Path | None = None,
    ) -> None:
        self._file_config = config
        self._watched_path = config.bundle or deploy_path
        self._listener = listener
        self._run = secrets.token_hex(4)
        self._field_maps = load_field_maps(config)
        self._started = threading.Event()
        self._operator = OperatorStateStore(config, job)
        self._wall_clock = WallClockMonitor()
        self._service_faults: ActiveFaults = {}
        self._stop = threading.Event()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.origin_s = time.monotonic()  # the run's time zero

    def stop(self) -> None:
        """Safe to call from any thread, and from a signal handler."""
        self._stop.set()
        self._wake_loop()

    def run(self) -> RunSummary:
        with self.open_services():
            return self.run_loop()

    @contextmanager
    def open_services(self) -> Iterator[None]:
        """Load the bundle, and start the broker, the feed, the sensors and the log."""
        with ExitStack() as stack, self._wake_reader, self._wake_writer:
            bundle = SharedBundle(self._file_config)
            thresholds = bundle.manifest.thresholds.model_dump(include=set(RATE_THRESHOLD_KEYS))
            machine_config = self._file_config.apply_rate_thresholds(thresholds)
            choice = self._operator.state
            self._controller = Controller(
                machine_config, self._run, choice.mode, choice.job, self._field_maps
            )
            config = self._controller.config
            odometer = self._controller.odometer
            self._telemetry = Telemetry(config, self._run, odometer)
            self._broker = stack.enter_context(closing(EmbeddedBroker(config.mqtt)))
            self._vision = VisionPipeline(config, bundle, self._watched_path, odometer, stack)
            diseases = bundle.manifest.diseases
            self._cab_state = CabStateBuilder(machine_config, self._run, choice.job, diseases)
            cab = CabProcess(
                machine_config, self._cab_state, self._vision.buffers, self._field_maps
            )
            self._cab = stack.enter_context(closing(cab))
            self._speed = stack.enter_context(closing(SpeedSource(config.speed, self._started)))
            self._broker.wait_until_ready()
            self._feed = FeedPublisher(
                config, self._run, self._get_time_s, self._wake_loop, self._broker.login
            )
            self._update_status()
            stack.enter_context(self._feed)
            if self._vision.all_recorded:  # a machine needs commands at once; a recording can wait
                self._vision.inference.wait_until_ready()
                self._feed.name_checked.wait(CONNECT_TIMEOUT_S)
                cab.wait_until_served()
            metadata = self._describe_run(bundle, thresholds)
            self._log = stack.enter_context(FieldLog(config.log_dir, metadata))
            self._images = stack.enter_context(ImageStore(config, self._log))
            self._snapshots = SnapshotSelector(config, self._images, self._vision.buffers)
            if cause := config.observe_only_reason:
                log.warning("Observing only, with no spraying: %s.", cause)
            if choice.mode != "auto" and not choice.off_cause:
                log.warning("The mode is %s, as the operator left it.", choice.mode)
            yield

    @property
    def cab_address(self) -> str | None:
        return self._cab.address

    def run_loop(self) -> RunSummary:
        """Run until stopped, or until the end of every recording has passed the nozzles."""
        self.origin_s = time.monotonic()
        self._vision.start(self.origin_s)
        self._started.set()
        for event in self._feed.drain_events():  # timed before the clock was set to zero
            self._handle_event(replace(event, at_s=0.0))
        notify_systemd("READY=1")
        state = self._run_step(None)
        try:
            while not self._stop.is_set() and not self._is_playback_finished():
                self._wait_until(state.next_s)
                state = self._run_step(state)
        finally:
            notify_systemd("STOPPING=1")
            self._publish_health(replace(state, at_s=self._get_time_s()))
            now_s = self._get_time_s()
            self._record_entry(now_s, Shutdown(now_s))
            self._send_command(now_s, self._controller.build_shutdown_command(now_s))
        if errors := [capture.error for capture in self._vision.captures if capture.error]:
            raise EdgeError("; ".join(errors))
        dropped_counts = self._vision.inference.queue.dropped
        return RunSummary(self._telemetry.frame_counts, dropped_counts, self._vision.skipped_counts)

    def _run_step(self, previous: ControlState | None) -> ControlState:
        update = self._vision.poll_update()
        cab_events = self._cab.poll_events(self._get_time_s())
        events = [*self._feed.drain_events(), *cab_events, *self._poll_speed(), *update.events]
        if previous and not (events or update) and self._get_time_s() < previous.next_s:
            # A frame was only forwarded, and a tick now would take a core from the network.
            self._vision.schedule_work(update, previous.kmh)
            return previous
        for event in events:
            self._handle_event(event)
        now_s = self._get_time_s()
        state = self._controller.tick(now_s)
        self._send_command(now_s, state.command)
        self._report_vision(now_s, update)
        self._vision.schedule_work(update, state.kmh)
        self._raise_alerts(now_s, [*state.alerts, *self._update_service_faults(now_s)])
        if clock := self._wall_clock.poll_change(now_s):
            self._record_entry(now_s, clock)
        self._cab.publish_state(state, self._get_all_faults(state), self._snapshots)
        if now_s - self._telemetry.health_s >= HEALTH_INTERVAL_S:
            self._publish_health(state)
            self._broker.restart_if_failed()
            self._operator.retry_save()
            if self._feed.client.is_alive:  # control has ticked, and its commands can leave
                notify_systemd("WATCHDOG=1")
        return state

    def _poll_speed(self) -> Iterator[SpeedReading]:
        for arrival_s, fix in self._speed.drain_fixes():
            at_s = max(arrival_s - self.origin_s, 0.0)
            yield SpeedReading(at_s, fix.kmh, fix.heading_deg, fix.lat, fix.lon, fix.is_rtk)

    def _handle_event(self, event: Event | OperatorFlag) -> None:
        if isinstance(event, OperatorFlag):
            self._snapshots.store_flagged_frames(event.at_s)
        else:
            self._controller.handle_event(event)
        self._record_entry(event.at_s, event)
        if isinstance(event, SpeedReading):
            self._telemetry.update_position(event)
        elif isinstance(event, ModeChanged | JobChanged):
            self._apply_operator_choice()

    def _apply_operator_choice(self) -> None:
        previous = self._operator.state
        choice = OperatorState(self._controller.mode, self._controller.job)
        if choice.mode != previous.mode:
            log.info("The mode is now %s.", choice.mode)
        if choice.job != previous.job:
            log.info("The job is now %r.", choice.job)
            self._vision.select_config(self._controller.config)
            self._update_status()
        self._operator.update_state(choice)

    def _report_vision(self, now_s: float, update: VisionUpdate) -> None:
        for result in update.results:
            captured_s = result.frame.captured_s - self.origin_s
            observation = self._telemetry.build_observation(now_s, captured_s, result)
            self._feed.publish(f"observation/{observation.camera}", observation)
            self._feed.flush_messages()
            self._snapshots.add_result(now_s, result, captured_s, observation.distance_m)
        for frame, finding in update.findings:
            captured_s = frame.captured_s - self.origin_s
            nozzles_m = self._controller.odometer.get_distance_m(captured_s)
            self._snapshots.add_finding(frame, finding, captured_s, nozzles_m)
        for kind, message in update.alerts.items():
            self._raise_alerts(now_s, [self._controller.create_alert(now_s, kind, "", message)])
        if update.new_bundle_sha256:
            self._record_entry(now_s, BundleSwap(now_s, update.new_bundle_sha256))
            self._update_status()

    def _update_service_faults(self, now_s: float) -> list[Alert]:
        """Collect the faults that control does not know, and return alerts for the new ones."""
        off_cause = self._operator.state.off_cause
        messages: dict[tuple[AlertKind, str], str | None] = {
            ("storage", ""): self._log.error,
            # Photos share the log's disk, so one alert is enough.
            ("storage", "photos"): None if self._log.error else self._images.error,
            ("storage", "mode"): self._operator.error,
            ("started_off", ""): off_cause and f"started OFF because {off_cause}; select a mode",
        }
        previous_faults = self._service_faults
        self._service_faults = {key: message for key, message in messages.items() if message}
        return [
            self._controller.create_alert(now_s, *key, message)
            for key, message in self._service_faults.items()
            if key not in previous_faults
        ]

    def _get_all_faults(self, state: ControlState) -> dict[tuple[str, str], str]:
        faults: dict[tuple[str, str], str] = {}
        faults.update([*state.faults.items(), *self._service_faults.items()])
        if self._feed.client.last_error:
            faults["broker", ""] = "the broker is not reachable, so no command arrives"
        return faults

    def _send_command(self, now_s: float, command: Command | None) -> None:
        if command:
            self._feed.publish("command", command)
            self._feed.flush_messages()
        self._record_entry(now_s, command or IdleTick(now_s))

    def _raise_alerts(self, now_s: float, alerts: Sequence[Alert]) -> None:
        self._feed.send_alerts(alerts)
        for alert in alerts:
            log.warning("Alert: %s.", alert.message)
            self._record_entry(now_s, alert)
            distance_m = self._controller.odometer.get_distance_m(now_s)
            photo = self._snapshots.store_alert_photo(now_s, alert, distance_m)
            self._cab_state.add_alert(alert, photo)

    def _record_entry(self, at_s: float, entry: Entry) -> None:
        self._log.append_entry(at_s, entry)
        self._cab_state.record_entry(at_s, entry)
        self._listener(entry)

    def _update_status(self) -> None:
        bundle_name = self._vision.inference.bundle.manifest.name
        self._feed.update_status(self._controller.config, self._controller.job, bundle_name)

    def _publish_health(self, state: ControlState) -> None:
        faults = self._get_all_faults(state)
        health = self._telemetry.build_health(
            state, faults, self._vision, self._feed.client.ignored_count
        )
        self._feed.publish("health", health)

    def _is_playback_finished(self) -> bool:
        if not self._vision.all_ended:
            return False
        odometer = self._controller.odometer
        end_m = max(
            odometer.get_distance_m(capture.last_captured_s - self.origin_s)
            + capture.camera.ahead_of_nozzles_m
            + capture.camera.view_length_m / 2
            for capture in self._vision.captures
        )
        return odometer.stopped or odometer.get_distance_m(self._get_time_s()) >= end_m

    def _describe_run(self, bundle: SharedBundle, thresholds: dict[str, float]) -> dict[str, str]:
        secret_keys = {"cameras": {"__all__": {"source"}}}  # a URL may contain a password
        return {
            "run": self._run,
            "config": self._file_config.model_dump_json(exclude=secret_keys),
            "bundle_sha256": bundle.sha256,
            "bundle_name": bundle.manifest.name,
            "second_stage": bundle.second_stage_name or "",
            "class_names": json.dumps(
                [*bundle.manifest.diseases, *bundle.manifest.healthy_classes]
            ),
            "default_rate_thresholds": json.dumps(thresholds),
            "default_treats": json.dumps(bundle.manifest.default_treats),
            "fields": serialize_field_maps(self._field_maps),
            "mode": self._controller.mode,
            "job": self._controller.job or "",
        }

    def _wait_until(self, due_s: float) -> None:
        pipes = self._vision.pipes + self._cab.pipes
        timeout_s = max(due_s - self._get_time_s(), 0)
        if self._wake_reader in wait([*pipes, self._wake_reader], timeout_s):
            self._wake_reader.recv(4096)

    def _wake_loop(self) -> None:
        with suppress(OSError):  # a wake-up is already pending, or the socket is closed
            self._wake_writer.send(b"!")

    def _get_time_s(self) -> float:
        return time.monotonic() - self.origin_s
