"""The check that `edge adapt` and `edge calibrate` make before they write a bundle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from edge.errors import EdgeError


class UpdateRefusedError(EdgeError):
    """No bundle was written. `outcome` holds the comparison of the old model with the new."""

    def __init__(self, objections: Sequence[str], outcome: Any) -> None:
        super().__init__(f"{'; '.join(objections)}. Nothing is written; --force writes it anyway")
        self.outcome = outcome


def check_permitted_loss(may_lose_pts: float | None) -> None:
    if may_lose_pts is not None and not 0 <= may_lose_pts <= 100:
        raise EdgeError(f"may_lose_pts is {may_lose_pts}, expected 0 to 100")
