"""Field maps as text in a field log, so that a replay needs none of their files."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import shapely

from edge.errors import EdgeError
from edge.position.field_map import FieldMap
from edge.position.plane import TangentPlane
from edge.position.rate_map import RateGrid, RateMap

FORMAT_VERSION = 1
_RATE_TYPE = np.dtype("<f4")


def serialize_field_maps(field_maps: Mapping[str | None, FieldMap]) -> str:
    """Return JSON that holds each distinct map once, with the names of its jobs."""
    jobs_by_map: dict[FieldMap, list[str | None]] = {}
    for job, field_map in field_maps.items():
        jobs_by_map.setdefault(field_map, []).append(job)
    maps = [_serialize_map(field_map) | {"jobs": jobs} for field_map, jobs in jobs_by_map.items()]
    return json.dumps({"version": FORMAT_VERSION, "maps": maps})


def deserialize_field_maps(text: str) -> dict[str | None, FieldMap]:
    document = json.loads(text)
    if document["version"] > FORMAT_VERSION:
        raise EdgeError(f"field geometry version {document['version']} is newer than this edge")
    field_maps = {}
    for stored in document["maps"]:
        field_maps.update(dict.fromkeys(stored["jobs"], _deserialize_map(stored)))
    return field_maps


def _serialize_map(field_map: FieldMap) -> dict[str, Any]:
    """Geometry is hexadecimal WKB, which keeps every bit of each coordinate."""
    plane = field_map.plane
    rate_map = field_map.rate_map
    return {
        "origin": [plane.lat, plane.lon] if plane else None,
        "allowed": shapely.to_wkb(field_map.allowed, hex=True),
        "excluded": shapely.to_wkb(field_map.excluded, hex=True),
        "prescription": rate_map
        and {
            "zones": shapely.to_wkb(rate_map.zones, hex=True).tolist(),
            "zone_rates": _encode_rates(rate_map.zone_rates_l_ha),
            "grids": [
                {
                    "south_west": [grid.south_deg, grid.west_deg],
                    "cell_size": [grid.cell_height_deg, grid.cell_width_deg],
                    "shape": grid.rates_l_ha.shape,
                    "rates": _encode_rates(grid.rates_l_ha),
                }
                for grid in rate_map.grids
            ],
        },
    }


def _deserialize_map(stored: Mapping[str, Any]) -> FieldMap:
    rate_map = None
    if prescription := stored["prescription"]:
        grids = [
            RateGrid(
                south_deg=grid["south_west"][0],
                west_deg=grid["south_west"][1],
                cell_height_deg=grid["cell_size"][0],
                cell_width_deg=grid["cell_size"][1],
                rates_l_ha=_decode_rates(grid["rates"]).reshape(grid["shape"]),
            )
            for grid in prescription["grids"]
        ]
        zones = shapely.from_wkb(np.array(prescription["zones"], object))
        rate_map = RateMap(grids, zones, _decode_rates(prescription["zone_rates"]))
    plane = TangentPlane(*stored["origin"]) if stored["origin"] else None
    allowed = shapely.from_wkb(stored["allowed"])
    return FieldMap(plane, allowed, shapely.from_wkb(stored["excluded"]), rate_map)


def _encode_rates(rates_l_ha: Any) -> str:
    return base64.b64encode(zlib.compress(rates_l_ha.astype(_RATE_TYPE).tobytes())).decode()


def _decode_rates(text: str) -> Any:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), _RATE_TYPE)
