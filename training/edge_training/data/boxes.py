"""Read the table of bounding boxes that is stored beside a set's splits."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from edge.arrays import Box
from edge.datasets.indexing import resolve_table_path
from edge.errors import EdgeError
from edge.files.tables import FILE_COLUMN_NAMES, read_table

CORNERS = ("x0", "y0", "x1", "y1")
FILE_NAMES = ("leaf_boxes.csv", "boxes.csv")


def find_boxes(set_directory: Path) -> dict[Path, list[Box]]:
    """Return the boxes of each image, or no entries if the set has no table of boxes."""
    paths = [set_directory / name for name in FILE_NAMES]
    return next((read_boxes(path) for path in paths if path.is_file()), {})


def read_boxes(path: Path) -> dict[Path, list[Box]]:
    table = read_table(path, FILE_COLUMN_NAMES, *CORNERS)
    boxes = defaultdict(list)
    for row in table.rows:
        x0, y0, x1, y1 = (table.parse_number(row, corner) for corner in CORNERS)
        box = (x0, y0, x1, y1)
        if not (0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1):
            raise EdgeError(f"{path}: {row['file']}: {box} is not a box in fractions of 1")
        boxes[resolve_table_path(path, row["file"])].append(box)
    return boxes
