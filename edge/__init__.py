"""Camera to variable-rate sprayer. This package runs on the device and never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edge.api import analyse_trial, diagnose, evaluate, grade, load
    from edge.errors import EdgeError
    from edge.perception.result_stream import to_dataframe
    from edge.perception.results import CanopyDiagnosis, CanopyGrade, Diagnosis, LeafGrade

    __version__: str

__all__ = [
    "CanopyDiagnosis",
    "CanopyGrade",
    "Diagnosis",
    "EdgeError",
    "LeafGrade",
    "analyse_trial",
    "diagnose",
    "evaluate",
    "grade",
    "load",
    "to_dataframe",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `edge --help` loads no NumPy."""
    if name == "__version__":
        value = import_module("importlib.metadata").version("edge-sprayer")
    elif name in __all__:
        value = getattr(import_module("edge.api"), name)
    else:
        raise AttributeError(f"module 'edge' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
