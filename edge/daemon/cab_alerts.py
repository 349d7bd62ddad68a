"""The cab page's list of alerts: what happened, what to do, and whether it still holds."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

MAX_ENTRIES = 20
BASE_RATE_ADVICE = "Drive on: the base rate applies."
# `broker` and `treated_disease` exist only on the page.
ADVICE_BY_KIND = {
    "speed_lost": "Check the speed sensor's cable. Hold your speed: the base rate applies.",
    "too_fast": "Slow down.",
    "camera_fault": f"Wipe the lens and check the cable. {BASE_RATE_ADVICE}",
    "no_foliage": BASE_RATE_ADVICE,
    "poor_view": BASE_RATE_ADVICE,
    "camera_direction": BASE_RATE_ADVICE,
    "camera_late": "Slow down.",
    "untreated_disease": "Drive on, and have these plants looked at.",
    "treated_disease": "Drive on: the product treats it.",
    "nozzle_limit": "Change your speed, or fit other nozzles.",
    "applied_silent": "Stop. Check the receiver's power and cable.",
    "applied_differs": "Stop. Check the tank, filter, pump and nozzles.",
    "broker": "Stop. Check the broker and the network cable.",
    "storage": "Drive on. Have the disk checked after this job.",
    "bundle_refused": "Drive on: the earlier model still runs.",
    "variant_fallback": "Drive on. The model runs more slowly until that is fixed.",
    "position_lost": "Check the antenna. To spray on without it, override and watch the edges.",
    "prescription_lost": "Check the antenna. Drive on.",
    "field_far": "Select this field's job.",
    "overlap_unavailable": "Drive on. Use the master switch over what you have sprayed.",
    "started_off": "Check the job, then press AUTO.",
}
FaultKey = tuple[str, str]  # kind and subject


@dataclass
class _Entry:
    at_s: float
    message: str
    photo: str | None = None
    # A notice reports something that happened once, so it neither holds nor clears.
    state: Literal["active", "cleared", "notice"] = "notice"


class AlertList:
    """Keeps the latest entry for each kind and subject."""

    def __init__(self) -> None:
        self._entries: dict[FaultKey, _Entry] = {}

    def add_alert(self, at_s: float, key: FaultKey, message: str, photo: str | None) -> None:
        self._entries[key] = _Entry(at_s, message, photo)

    def update_states(self, now_s: float, faults: Mapping[FaultKey, str]) -> None:
        """Mark the entries in `faults` as active, and those that have left it as cleared."""
        for key, entry in self._entries.items():
            if entry.state == "active" and key not in faults:
                entry.state = "cleared"
        for key, message in faults.items():
            entry = self._entries.setdefault(key, _Entry(now_s, message))
            entry.message = message
            entry.state = "active"

    def serialize_entries(self, now_s: float) -> list[dict[str, Any]]:
        """Return active faults, then other active entries, then the rest; each newest first."""

        def get_rank(item: tuple[FaultKey, _Entry]) -> tuple[bool, bool, float]:
            (kind, _), entry = item
            is_active = entry.state == "active"
            return is_active, is_active and not is_finding(kind), entry.at_s

        return [
            {
                "at_s": entry.at_s,
                "age_s": now_s - entry.at_s,
                "is_finding": is_finding(kind),
                "message": _format_message(kind, subject, entry.message),
                "advice": ADVICE_BY_KIND.get(kind, ""),
                "photo": entry.photo,
                "state": entry.state,
            }
            for (kind, subject), entry in sorted(self._entries.items(), key=get_rank, reverse=True)
        ][:MAX_ENTRIES]


def is_finding(kind: str) -> bool:
    """Return whether `kind` concerns the crop, and not the machine."""
    return kind.endswith("_disease")


def _format_message(kind: str, subject: str, message: str) -> str:
    """Spell a class name such as `downy_mildew` as words, and leave the subject's name alone."""
    if not is_finding(kind):
        return message
    before, separator, after = message.partition(subject)
    return before + separator + re.sub("_+", " ", after)
