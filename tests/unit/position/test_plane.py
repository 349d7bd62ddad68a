import math

import pytest
from pyproj import Geod

from edge.position.plane import TangentPlane


@pytest.mark.parametrize(("lat", "lon"), [(0, 0), (46.5, 6.6), (-41.5, 179.9999), (60, -120)])
@pytest.mark.parametrize("azimuth_deg", [0, 60, 90, 225])
def test_plane_agrees_with_the_geodesic_over_300_m(lat, lon, azimuth_deg):
    end_lon, end_lat, _ = Geod(ellps="WGS84").fwd(lon, lat, azimuth_deg, 300)
    azimuth = math.radians(azimuth_deg)
    expected_m = 300 * math.sin(azimuth), 300 * math.cos(azimuth)
    assert TangentPlane(lat, lon).to_metres(end_lat, end_lon) == pytest.approx(expected_m, abs=0.02)
