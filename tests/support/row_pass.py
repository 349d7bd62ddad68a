"""Drive the controller along a row that is given as evidence, with no image or network."""

from itertools import groupby, pairwise

import numpy as np

from edge.control.controller import Controller
from edge.control.events import FrameEvidence, SpeedReading
from edge.simulation.example import create_example_config

# Fractions of foliage, doubtful foliage, treated disease and untreated disease.
CLEAN = (0.5, 0, 0, 0)
GAP = (0, 0, 0, 0)
MILD = (0.5, 0, 0.02, 0)
BAD = (0.5, 0, 0.3, 0)
VIRUS = (0.5, 0, 0, 0.2)
UNCERTAIN = (0.5, 0.4, 0, 0)
RATES = {"base_l_ha": 300, "max_l_ha": 400, "clean_l_ha": 200}
MEASURED = {"source": "mqtt"}
SPEED_M_S = 1.5


def create_row(start_m, end_m, inside, outside=CLEAN):
    return lambda at_m: inside if start_m <= at_m < end_m else outside


class RowPass:
    """Drives at SPEED_M_S past `row(metres)`, with 15 frames and speed readings a second.

    `alter_frame` maps each FrameEvidence to the one that control gets.
    """

    def __init__(
        self,
        row,
        duration_s=10,
        events=(),
        latency_s=0.02,
        no_frames_s=(0, 0),
        no_speed_s=(0, 0),
        alter_frame=lambda frame: frame,
        **config_changes,
    ):
        self.config = create_example_config(**config_changes)
        events = list(events)
        for at_s in np.arange(0, duration_s, 1 / 15).tolist():
            if not no_speed_s[0] <= at_s < no_speed_s[1]:
                events.append(SpeedReading(at_s, 3.6 * SPEED_M_S))
            for camera in [] if no_frames_s[0] <= at_s < no_frames_s[1] else self.config.cameras:
                rear_m = SPEED_M_S * at_s + camera.ahead_of_nozzles_m - 0.5
                slices = [row(rear_m + (index + 0.5) / 20) for index in range(20)]
                evidence = np.array(
                    [slices] * len(self.config.get_camera_sections(camera)), np.float32
                )
                labels = ("mosaic_virus",) * len(evidence)
                frame = FrameEvidence(at_s + latency_s, camera.name, at_s, evidence, labels)
                events.append(alter_frame(frame))
        self.commands = []
        self.alerts = []
        self._run_control(sorted(events, key=lambda event: event.at_s), duration_s)

    def _run_control(self, events, duration_s):
        controller = Controller(self.config, "run")
        now_s = 0.0
        while now_s < duration_s:
            while events and events[0].at_s <= now_s:
                controller.handle_event(events.pop(0))
            state = controller.tick(now_s)
            self.commands += [state.command] if state.command else []
            self.alerts += state.alerts
            now_s = min([state.next_s + 1e-6, *(event.at_s for event in events[:1])])

    def get_command(self, at_s):
        return [command for command in self.commands if command.sent_ms <= 1000 * at_s][-1]

    def get_dose(self, at_m, section=0):
        command = self.get_command(at_m / SPEED_M_S - self.config.sections[section].lag_s)
        return command.sections[section].reason, command.sections[section].rate_l_ha

    def find_span_m(self, reason, section=0):
        """Return the start and end of the only stretch with this reason."""
        groups = groupby(self.commands, lambda command: command.sections[section].reason)
        changes = [next(group) for _, group in groups]
        [span] = [pair for pair in pairwise(changes) if pair[0].sections[section].reason == reason]
        lag_s = self.config.sections[section].lag_s
        return [SPEED_M_S * (command.sent_ms / 1000 + lag_s) for command in span]

    def is_ever_shut(self, section=0):
        return not all(command.sections[section].on for command in self.commands)

    @property
    def alert_kinds(self):
        return [alert.kind for alert in self.alerts]
