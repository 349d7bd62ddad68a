"""Explains why a log of an earlier release replays differently."""

from __future__ import annotations

from collections.abc import Iterator

from edge.control.commands import Command

FIRST_CURRENT_VERSION = 3  # logs from this format version on were written by today's control
NO_TICKS = "a version 1 log lacks the ticks that an exact replay needs"
GAP_EVIDENCE = "a gap now shuts a section only if its edge entered the view with the ground"
MOTION_FUSION = "the picture now decides standstill and direction together with the speed sensor"
OFF_ALWAYS_SENT = "OFF, and a job without rates, now always close the receiver"


def find_control_changes(
    log_version: int, logged: Command | None, replayed: Command | None
) -> Iterator[str]:
    """Yield the changes of control that turn the last `logged` command into `replayed`."""
    if log_version >= FIRST_CURRENT_VERSION or replayed is None:
        return
    for index, set_point in enumerate(replayed.sections):
        logged_reason = logged.sections[index].reason if logged else None
        reasons = {logged_reason, set_point.reason}
        if len(reasons) == 1:
            continue
        if set_point.reason == "off":
            yield OFF_ALWAYS_SENT
        elif reasons & {"standstill", "speed_lost"}:
            yield MOTION_FUSION
        elif "unsure" in reasons and reasons & {"no_canopy", "clean"}:
            yield GAP_EVIDENCE
