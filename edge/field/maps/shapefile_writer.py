"""Writes quadrilaterals as an ESRI shapefile in WGS 84, from arrays.

Every record has the same size, so a chunk is one structured array. A general writer works record
by record, which takes about a minute for a fleet's day.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from edge.arrays import Array

WGS84_WKT = (
    'GEOGCS["GCS_WGS_1984",DATUM["D_WGS_1984",SPHEROID["WGS_1984",6378137.0,298.257223563]],'
    'PRIMEM["Greenwich",0.0],UNIT["Degree",0.0174532925199433]]'
)
_FILE_CODE = 9994
_VERSION = 1000
_POLYGON_TYPE = 5
_HEADER_BYTES = 100
_RECORD_HEADER_BYTES = 8
_INDEX_ENTRY_BYTES = 8
_WORD_BYTES = 2  # the unit of lengths and offsets
_RECORD = np.dtype(
    [
        ("number", ">i4"),
        ("content_words", ">i4"),
        ("shape_type", "<i4"),
        ("bounds", "<f8", (2, 2)),
        ("part_count", "<i4"),
        ("point_count", "<i4"),
        ("part_start", "<i4"),
        ("points", "<f8", (5, 2)),
    ]
)


class DbfField(NamedTuple):
    name: str
    width: int = 1  # in bytes
    decimals: int | None = None  # None for text


class QuadWriter:
    """Appends records. `open_quad_shapefile` writes the headers."""

    def __init__(
        self, shp: BinaryIO, shx: BinaryIO, dbf: BinaryIO, fields: Sequence[DbfField]
    ) -> None:
        self._shp = shp
        self._shx = shx
        self._dbf = dbf
        self._fields = fields
        self._record_count = 0
        self._bounds = np.full((2, 2), np.nan)

    def write_records(self, corners: Array, columns: Sequence[str | Array]) -> None:
        """Write anticlockwise (count, 4, 2) `corners`, with a column or constant for each field."""
        indices = self._record_count + np.arange(len(corners))
        records = np.zeros(len(corners), _RECORD)
        records["number"] = indices + 1
        records["content_words"] = (_RECORD.itemsize - _RECORD_HEADER_BYTES) // _WORD_BYTES
        records["shape_type"] = _POLYGON_TYPE
        records["bounds"] = np.stack([corners.min(axis=1), corners.max(axis=1)], axis=1)
        records["part_count"] = 1
        records["point_count"] = 5
        records["points"] = corners[:, [0, 3, 2, 1, 0]]  # an outer ring runs clockwise
        self._shp.write(records.tobytes())
        offsets = (_HEADER_BYTES + indices * _RECORD.itemsize) // _WORD_BYTES
        self._shx.write(np.stack([offsets, records["content_words"]], 1).astype(">i4").tobytes())
        layout = [("deleted", "S1"), *((field.name, f"S{field.width}") for field in self._fields)]
        attributes = np.empty(len(corners), layout)
        attributes["deleted"] = b" "
        for field, column in zip(self._fields, columns, strict=True):
            attributes[field.name] = _encode_column(field, column)
        self._dbf.write(attributes.tobytes())
        self._record_count += len(corners)
        self._bounds[0] = np.fmin(self._bounds[0], corners.min(axis=(0, 1)))
        self._bounds[1] = np.fmax(self._bounds[1], corners.max(axis=(0, 1)))

    def write_headers(self) -> None:
        """Write each file's header at its start, for the records so far."""
        for file, record_bytes in ((self._shp, _RECORD.itemsize), (self._shx, _INDEX_ENTRY_BYTES)):
            file_words = (_HEADER_BYTES + self._record_count * record_bytes) // _WORD_BYTES
            file.seek(0)
            file.write(struct.pack(">i20xi", _FILE_CODE, file_words))
            file.write(struct.pack("<2i4d32x", _VERSION, _POLYGON_TYPE, *self._bounds.ravel()))
        today = date.today()
        header_bytes = 32 * (1 + len(self._fields)) + 1
        record_bytes = 1 + sum(field.width for field in self._fields)
        self._dbf.seek(0)
        self._dbf.write(bytes([3, today.year - 1900, today.month, today.day]))  # dBASE III
        self._dbf.write(struct.pack("<IHH20x", self._record_count, header_bytes, record_bytes))
        for name, width, decimals in self._fields:
            field_type = b"C" if decimals is None else b"N"
            self._dbf.write(
                struct.pack("<11sc4xBB14x", name.encode(), field_type, width, decimals or 0)
            )
        self._dbf.write(b"\r")


@contextmanager
def open_quad_shapefile(path: Path, fields: Sequence[DbfField]) -> Iterator[QuadWriter]:
    """Create `path` and its .shx, .dbf, .prj and .cpg files."""
    path.with_suffix(".prj").write_text(WGS84_WKT, encoding="ascii")
    path.with_suffix(".cpg").write_text("UTF-8", encoding="ascii")
    with (
        path.open("wb") as shp,
        path.with_suffix(".shx").open("wb") as shx,
        path.with_suffix(".dbf").open("wb") as dbf,
    ):
        writer = QuadWriter(shp, shx, dbf, fields)
        writer.write_headers()
        yield writer
        writer.write_headers()


def _encode_column(field: DbfField, column: str | Array) -> Array:
    """Format each distinct value of `column` once. Asterisks are a missing number."""
    if field.decimals is None:
        texts, indices = np.unique(column, return_inverse=True)
        cells = [
            text.encode()[: field.width].decode(errors="ignore").encode().ljust(field.width)
            for text in texts
        ]
    else:
        numbers, indices = np.unique(
            np.asarray(column, float).round(field.decimals), return_inverse=True
        )
        encoded = [b"%*.*f" % (field.width, field.decimals, number) for number in numbers.tolist()]
        missing = b"*" * field.width
        cells = [missing if b"nan" in cell or len(cell) > field.width else cell for cell in encoded]
    return np.asarray(np.array(cells)[indices])
