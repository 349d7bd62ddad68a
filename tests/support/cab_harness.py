"""The cab page's real server and state builder, fed with control states that a test composes."""

import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from edge.control.commands import Alert, Command, SetPoint
from edge.control.controller import Controller
from edge.control.events import AppliedReport
from edge.daemon.cab_state import CabStateBuilder
from edge.daemon.frame_buffer import FrameMetadata
from edge.field.entries import PhotoEntry
from edge.field.photo_masks import encode_photo
from edge.simulation.example import create_example_config
from edge.web.cab import CabPage

PHOTO_FILE = "000001/evidence/000001.jpg"
IMAGE_BGR = np.full((512, 512, 3), (50, 130, 60), np.uint8)


def create_cab_config(directory, camera_count=1, sections_per_camera=2, **changes):
    camera = dict(create_example_config().cameras[0])
    names = ["left", "right", "left_rear", "right_rear"][:camera_count]
    edges = np.linspace(0, 1, sections_per_camera + 1).tolist()
    return create_example_config(
        log_dir=directory,
        web={"port": 0},
        machine={"tank_l": 1000},
        speed={"source": "gpsd"},
        jobs=[{"name": "North block, copper"}],
        cameras=[camera | {"name": name, "scene_moves": name.split("_")[0]} for name in names],
        sections=[
            {
                "name": f"{name}-{index + 1}",
                "camera": name,
                "band": edges[index : index + 2],
                "share": 0.125,
            }
            for name in names
            for index in range(sections_per_camera)
        ],
        **changes,
    )


class CabHarness:
    def __init__(self, config, frame_size, outlines):
        self.config = config
        self.presses = []
        self.is_hung = False
        self.now_s = 0.0
        self.builder = CabStateBuilder(config, "run", None, ["downy_mildew"])
        self._control = Controller(config, "run").tick(0.0)
        self._faults = {}
        self._snapshots = SimpleNamespace(
            latest={
                camera.name: FrameMetadata(camera.name, 0, 0.0, frame_size)
                for camera in config.cameras
            },
            find_evidence_photo=lambda name, _: PhotoEntry(0, name, "evidence", PHOTO_FILE, 0),
        )
        self.page = CabPage(
            config,
            "run",
            {None: outlines},
            self._read_state,
            self._render_view,
            self.presses.append,
        )
        self.advance_time()

    def advance_time(self, reasons=("clean",), faults=None, master=True, duration_s=0.1, **changes):
        """Publish a state `duration_s` later, at 5.4 km/h. With `master` None, nothing reports."""
        rates_l_ha = {"clean": 200, "disease": 400, "off": 0, "no_canopy": 0}
        points = []
        for index, section in enumerate(self.config.sections):
            reason = reasons[index % len(reasons)]
            rate_l_ha = rates_l_ha.get(reason, 300)
            flow_l_min = rate_l_ha * 5.4 * self.config.get_served_width_m(section) / 600
            fields = {"rate_l_ha": rate_l_ha, "flow_l_min": flow_l_min, "reason": reason}
            points.append(SetPoint(name=section.name, on=rate_l_ha > 0, **fields))
        header = {"run": "run", "seq": 0, "sent_ms": 0, "valid_ms": 300, "kmh": 5.4}
        self.builder.record_entry(
            self.now_s, Command(**header, fallback="uniform", sections=points)
        )
        flows = {point.name: point.flow_l_min if master else 0.0 for point in points}
        for _ in range(round(duration_s / 0.1)):
            if master is not None:
                report = AppliedReport(self.now_s, "run", 0, master, flows)
                self.builder.record_entry(self.now_s, report)
            self.now_s += 0.1
        for (kind, subject), message in (faults or {}).items():
            if (kind, subject) not in self._faults:
                at_ms = round(1000 * self.now_s)
                alert = Alert(run="run", at_ms=at_ms, kind=kind, subject=subject, message=message)
                self.builder.add_alert(alert, PHOTO_FILE if subject else None)
        self._faults = faults or {}
        fields = {"at_s": self.now_s, "kmh": 5.4, "distance_m": 1.5 * self.now_s} | changes
        control = replace(self._control, **fields)
        self.state = self.builder.build_state(control, self._faults, self._snapshots)
        self.page.sample_state()

    def _read_state(self):
        if not self.is_hung:
            self.state["published_s"] = time.monotonic()
        return self.state

    def _render_view(self, frame):
        height, width = frame["size"]
        return IMAGE_BGR[:height, :width]


@contextmanager
def serve_cab(config, frame_size=(320, 512), outlines=()):
    path = config.log_dir / PHOTO_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    masks = dict.fromkeys(("leaf", "treated", "untreated"), np.zeros((8, 8), np.float32))
    path.write_bytes(encode_photo(IMAGE_BGR[:320], masks | {"treated": np.eye(8, dtype="f4")}, 90))
    harness = CabHarness(config, frame_size, outlines)
    with harness.page:
        yield harness
