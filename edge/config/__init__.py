"""The daemon's config. A config that cannot work is refused, with the offending values."""

from edge.config.application import FieldFiles, Job, Product, Rates
from edge.config.cameras import Camera, Direction, check_source, is_live
from edge.config.constants import (
    CELL_M,
    DETECTION_TIME_S,
    GAP_COVER,
    STANDSTILL_KMH,
    THIN_COVER,
    count_cells,
    is_diseased,
)
from edge.config.machine import Control, Machine, Section, Speed
from edge.config.schema import RATE_THRESHOLD_KEYS, Config, get_default_bundle_path, read_config
from edge.config.services import Endpoint, Inference, Log, Mqtt, Web, is_loopback

__all__ = [
    "CELL_M",
    "DETECTION_TIME_S",
    "GAP_COVER",
    "RATE_THRESHOLD_KEYS",
    "STANDSTILL_KMH",
    "THIN_COVER",
    "Camera",
    "Config",
    "Control",
    "Direction",
    "Endpoint",
    "FieldFiles",
    "Inference",
    "Job",
    "Log",
    "Machine",
    "Mqtt",
    "Product",
    "Rates",
    "Section",
    "Speed",
    "Web",
    "check_source",
    "count_cells",
    "get_default_bundle_path",
    "is_diseased",
    "is_live",
    "is_loopback",
    "read_config",
]
