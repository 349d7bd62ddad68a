"""Publish the daemon's messages, and convert inbound messages to control events."""

from __future__ import annotations

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version

from paho.mqtt.client import MQTTMessageInfo

from edge.config import Config
from edge.control.commands import Alert, Command, Message
from edge.control.events import AppliedReport, Event, JobChanged, ModeChanged, SpeedReading
from edge.errors import EdgeError
from edge.feed import messages
from edge.feed.client import Login, MqttClient
from edge.feed.messages import Status, build_topic

MAX_QUEUED_ALERTS = 200
FLUSH_TIMEOUT_S = 0.002
NAME_PROBE_S = 0.2  # long enough for four commands of a daemon that is already running
OFFLINE = Status(state="offline")
log = logging.getLogger(__name__)


class FeedPublisher:
    def __init__(
        self,
        config: Config,
        run: str,
        get_time_s: Callable[[], float],
        wake_loop: Callable[[], None] = lambda: None,
        login: Login | None = None,
    ) -> None:
        self._device = config.device
        self._job_names = {job.name for job in config.jobs}
        self._get_time_s = get_time_s
        self._wake_loop = wake_loop
        self._online_status = build_online_status(config, run)
        self._closing = False
        self._alerts: deque[Alert] = deque()
        self._unsent_message: MQTTMessageInfo | None = None
        self._unacknowledged_alert: MQTTMessageInfo | None = None
        # One queue for each topic, so that a flood on one topic cannot evict an "off" command.
        self._inboxes: list[deque[Event]] = []
        self.client = client = MqttClient(config.mqtt, "daemon", login)
        self._status_topic = build_topic(config.device, "status")
        client.paho.will_set(self._status_topic, OFFLINE.to_json(), qos=1, retain=True)
        self.name_checked = threading.Event()  # set once the check for a duplicate name is done
        self._owns_device_name = False
        self._has_name_conflict = False
        client.on_connect = self._handle_connect
        client.subscribe_to_topic(
            build_topic(config.device, "command"),
            Command,
            lambda command: self._check_duplicate_device(command.run, math.inf),
        )
        client.subscribe_to_topic(
            build_topic(config.device, "health"),
            messages.Health,
            lambda health: self._check_duplicate_device(health.run, health.uptime_s),
        )
        client.subscribe_to_topic(self._status_topic, Status, self._restore_online_status)

        self._put_mode = self._create_inbox()
        self._put_job = self._create_inbox()
        put_applied = self._create_inbox()
        put_speed = self._create_inbox()
        client.subscribe_to_topic(
            build_topic(config.device, "in/control"),
            messages.ControlIn,
            self._handle_control,
            qos=1,
        )
        client.subscribe_to_topic(
            build_topic(config.device, "in/applied"),
            messages.AppliedIn,
            lambda message: put_applied(create_applied_report(get_time_s(), message)),
        )
        if config.speed.source == "mqtt":
            client.subscribe_to_topic(
                build_topic(config.device, "in/speed"),
                messages.SpeedIn,
                lambda message: put_speed(
                    SpeedReading(get_time_s(), message.kmh, message.heading_deg)
                ),
            )

    def __enter__(self) -> FeedPublisher:
        self.client.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        if self._owns_device_name and self.client.paho.is_connected():
            with suppress(RuntimeError):  # if the connection has closed, the last will applies
                for alert in self._alerts:
                    self._publish_alert(alert)
                self._publish_status(OFFLINE).wait_for_publish(1.0)
        self.client.close()

    def drain_events(self) -> list[Event]:
        """Return the inbound events. Raises EdgeError if an older daemon has this device name."""
        if self._has_name_conflict:
            raise EdgeError(
                f"another daemon is running as device {self._device!r}; stop it, or rename this one"
            )
        events = [inbox.popleft() for inbox in self._inboxes for _ in range(len(inbox))]
        return sorted(events, key=lambda event: (event.at_s, not isinstance(event, JobChanged)))

    def update_status(self, config: Config, job: str | None, bundle_name: str) -> None:
        """Announce the rates and widths of `config`, which has `job` applied."""
        status = build_online_status(config, self._online_status.run or "")
        self._online_status = status.model_copy(update={"job": job, "bundle": bundle_name})
        if self._owns_device_name:
            self._publish_status(self._online_status)

    def publish(self, leaf: str, message: Message) -> None:
        if self._owns_device_name:
            self._unsent_message = self.client.publish_if_connected(
                build_topic(self._device, leaf), message
            )

    def flush_messages(self) -> None:
        """Wait briefly until the network thread has sent the last message of `publish`.

        That thread needs the GIL, so without this it would run only once the caller is idle.
        """
        unsent = self._unsent_message
        self._unsent_message = None
        if unsent is not None:
            with suppress(RuntimeError):  # the connection has just closed
                unsent.wait_for_publish(FLUSH_TIMEOUT_S)

    def send_alerts(self, alerts: Sequence[Alert]) -> None:
        """Queue `alerts`, and publish the oldest once the previous one is acknowledged.

        Call this at every tick.
        """
        for alert in alerts:
            if len(self._alerts) < MAX_QUEUED_ALERTS:
                self._alerts.append(alert)
            else:
                log.warning(
                    "Dropped an alert: %d are already queued for the broker.", len(self._alerts)
                )
        previous_alert = self._unacknowledged_alert
        if (
            self._alerts
            and self._owns_device_name
            and self.client.paho.is_connected()
            and (not previous_alert or previous_alert.is_published())
        ):
            self._unacknowledged_alert = self._publish_alert(self._alerts.popleft())

    def _handle_control(self, message: messages.ControlIn) -> None:
        at_s = self._get_time_s()
        if message.job and message.job not in self._job_names:
            self.client.ignored_count += 1
            if message.mode != "off":  # any other mode would spray at another job's rates
                return
        elif message.job is not None:
            self._put_job(JobChanged(at_s, message.job or None))
        if message.mode:
            self._put_mode(ModeChanged(at_s, message.mode))

    def _handle_connect(self) -> None:
        if self._owns_device_name:
            self._publish_status(self._online_status)
        else:  # a receiver that switches to a duplicate daemon never returns to the first
            threading.Timer(NAME_PROBE_S, self._acquire_device_name).start()

    def _acquire_device_name(self) -> None:
        if not (self._has_name_conflict or self._closing):
            self.client.unsubscribe_from_topic(build_topic(self._device, "command"))
            self._publish_status(self._online_status)
            self._owns_device_name = True
        self.name_checked.set()

    def _check_duplicate_device(self, run: str, uptime_s: float) -> None:
        """Record a name conflict if `run` is another daemon that started earlier than this one."""
        if run != self._online_status.run and uptime_s > self._get_time_s():
            self._has_name_conflict = True
            self._owns_device_name = False

    def _publish_alert(self, alert: Alert) -> MQTTMessageInfo | None:
        """Publish `alert` at QoS 1, which paho retransmits. Return None if the send failed."""
        info = self.client.paho.publish(build_topic(self._device, "alert"), alert.to_json(), qos=1)
        return None if info.rc else info  # is_published() raises after a failed send

    def _publish_status(self, status: Status) -> MQTTMessageInfo:
        return self.client.paho.publish(self._status_topic, status.to_json(), qos=1, retain=True)

    def _restore_online_status(self, status: Status) -> None:
        # The last will of a stale connection can be published after the reconnection.
        if status.state == "offline" and self._owns_device_name and not self._closing:
            self._publish_status(self._online_status)

    def _create_inbox(self) -> Callable[[Event], None]:
        inbox: deque[Event] = deque(maxlen=16)
        self._inboxes.append(inbox)

        def enqueue_event(event: Event) -> None:
            inbox.append(event)
            if isinstance(event, ModeChanged):  # the rest can wait for the next tick
                self._wake_loop()

        return enqueue_event


def create_applied_report(at_s: float, message: messages.AppliedIn) -> AppliedReport:
    flows = {section.name: section.flow_l_min for section in message.sections}
    return AppliedReport(at_s, message.run, message.seq, message.master, flows)


def build_online_status(config: Config, run: str) -> Status:
    return Status(
        state="online",
        run=run,
        version=version("edge-sprayer"),
        commanding=config.observe_only_reason is None,
        base_l_ha=config.rates.base_l_ha if config.rates else None,
        max_l_ha=config.rates.highest_l_ha if config.rates else None,
        sections=[
            messages.SectionInfo(
                name=section.name,
                camera=section.camera,
                served_m=config.get_served_width_m(section),
                nozzle_l_min=section.nozzle_l_min,
            )
            for section in config.sections
        ],
    )
