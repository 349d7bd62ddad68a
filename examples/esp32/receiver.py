"""Command validation for MicroPython. It follows the rules in docs/feed.md.

Times are whole milliseconds, since an ESP32's floats lose them within five hours.
"""

import json

SPACING_MS = 25
DRIFT_EVERY_MS = 5000  # the offset may rise 1 ms in this time


class CandidateRun:
    def __init__(self, run, seq, sent_ms, offset_ms):
        self.run = run
        self.last_seq = seq
        self.first_sent_ms = sent_ms
        self.offset_ms = offset_ms
        self.command_count = 1


class Receiver:
    def __init__(self, max_l_ha):
        self.max_l_ha = max_l_ha
        self.command = None
        self.expires_ms = 0
        self.run = None
        self.retired_runs = []
        self.candidate = None

    def handle_command(self, payload, now_ms):
        """Validate `payload`, and return whether it became the current command."""
        try:
            command = json.loads(payload)
            run = command["run"]
            seq = int(command["seq"])
            sent_ms = int(command["sent_ms"])
            valid_ms = int(command["valid_ms"])
            is_valid = 0 < valid_ms <= 2000 and command["fallback"] in ("uniform", "closed")
            for set_point in command["sections"]:
                is_valid = (
                    is_valid
                    and 0 <= set_point["rate_l_ha"] <= self.max_l_ha
                    and "name" in set_point
                )
                is_valid = (
                    is_valid
                    and 0 <= set_point.get("duty", 0) <= 1
                    and set_point["on"] in (True, False)
                )
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            return False
        if not is_valid or run in self.retired_runs:
            return False
        if run != self.run:
            if not self.confirm_new_run(run, seq, sent_ms, now_ms):
                return False
        elif seq <= self.seq:
            return False
        drift_ms = (now_ms - self.drift_applied_ms) // DRIFT_EVERY_MS
        self.drift_applied_ms += drift_ms * DRIFT_EVERY_MS
        self.seq = seq
        self.offset_ms = min(self.offset_ms + drift_ms, now_ms - sent_ms)
        expires_ms = sent_ms + self.offset_ms + valid_ms
        if now_ms > expires_ms:
            return False
        self.command = command
        self.expires_ms = expires_ms
        return True

    def confirm_new_run(self, run, seq, sent_ms, now_ms):
        """Switch to `run` and return True once three of its commands have a consistent delay."""
        candidate = self.candidate
        offset_ms = now_ms - sent_ms
        if (
            not candidate
            or candidate.run != run
            or abs(offset_ms - candidate.offset_ms) > SPACING_MS
        ):
            self.candidate = CandidateRun(run, seq, sent_ms, offset_ms)
            return False
        if seq > candidate.last_seq:
            candidate.last_seq = seq
            candidate.command_count += 1
        if candidate.command_count < 3 or sent_ms - candidate.first_sent_ms <= 2 * SPACING_MS:
            return False
        self.retired_runs = self.retired_runs[-50:] + [self.run]  # noqa: RUF005, as MicroPython has no [*a]
        self.run = run
        self.offset_ms = candidate.offset_ms
        self.drift_applied_ms = now_ms
        self.candidate = None
        return True

    def get_state(self, now_ms):
        """Return "waiting", "following", or one of the fallbacks "uniform" and "closed"."""
        if self.command is None:
            return "waiting"
        return "following" if now_ms < self.expires_ms else self.command["fallback"]

    def get_duty(self, name, now_ms, uniform_duty):
        state = self.get_state(now_ms)
        if state != "following":
            return uniform_duty if state == "uniform" else 0
        for set_point in self.command["sections"]:
            if set_point["name"] == name:
                return set_point.get("duty", uniform_duty) if set_point["on"] else 0
        return uniform_duty
