"""Drawn images for a bundle's probes, so that it contains nobody's photo."""

from __future__ import annotations

import numpy as np

from edge.arrays import Array
from edge.imaging.transforms import resize_antialiased
from edge.synthetic.rows import RowLayout, SyntheticRow


def draw_probe_images() -> Array:
    """Return two uint8 BGR frames that show mildew, healthy foliage and a gap."""
    row = SyntheticRow(RowLayout(2.0, gaps=((1.5, 2.0),), mildew=((0.0, 1.0),)))
    return np.stack(
        [resize_antialiased(row.render_view(start_m)[0], (192, 320)) for start_m in (0.0, 1.0)]
    )
