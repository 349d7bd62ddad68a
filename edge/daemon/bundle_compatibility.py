"""The conditions under which a bundle may replace the one that a daemon is running."""

from __future__ import annotations

from edge.bundle.manifest import Manifest
from edge.config import Config
from edge.errors import EdgeError


def check_treats_preserved(current: Manifest, candidate: Manifest, config: Config) -> None:
    """Refuse a `candidate` that would treat none of the diseases that `current` treats by default.

    Only a product without `treats` relies on the default.
    """
    products = [config.product, *(job.product for job in config.jobs if job.product)]
    if all(product.treats is not None for product in products):
        return
    if current.default_treats and set(current.default_treats).isdisjoint(candidate.default_treats):
        raise EdgeError(
            f"the product treats {', '.join(current.default_treats)} by default, and the new "
            f"bundle treats none of them (its diseases: {', '.join(candidate.diseases) or 'none'});"
            " set product.treats and restart the daemon to use it"
        )


def check_frame_size_preserved(current: Manifest, candidate: Manifest) -> None:
    """Refuse a `candidate` with another frame size, for which the frame buffers are allocated."""
    for key in ("frame", "portrait_frame"):
        current_size = getattr(current.inputs, key)
        candidate_size = getattr(candidate.inputs, key)
        if candidate_size != current_size:
            raise EdgeError(
                f"inputs.{key} is {candidate_size} in the new bundle and {current_size} in the "
                "running one; restart the daemon to change it"
            )
