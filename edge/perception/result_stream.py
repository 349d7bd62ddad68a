"""What the Python API returns: results with their details, in an iterator that notebooks show."""

from __future__ import annotations

import html
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image as Pillow

from edge.arrays import Grid, Image, Size
from edge.errors import create_missing_extra_error
from edge.imaging.transforms import crop_to_box, resize_bilinear
from edge.perception.overlay import draw_overlay
from edge.perception.results import Finding, Prediction, ResultT

if TYPE_CHECKING:
    import pandas

PREVIEW_ROW_COUNT = 10


@dataclass(frozen=True)
class PredictionDetails:
    prediction: Prediction[Any]
    classes: Sequence[str]
    provenance: Mapping[str, Any]
    get_image_size: Callable[[], Size]
    read_preview: Callable[[], Image]

    def compute_masks(self) -> dict[str, Grid]:
        masks = {}
        for name, area in self.prediction.areas.items():
            masks[name] = np.zeros(self.get_image_size(), bool)
            window = crop_to_box(masks[name], self.prediction.box)
            window[...] = resize_bilinear(area.astype(np.float32), window.shape) >= 0.5
        return masks

    def get_probabilities(self) -> dict[str, float]:
        probabilities = self.prediction.probabilities
        if probabilities is None:
            return {}
        return {
            self.classes[index]: float(probabilities[index]) for index in np.argsort(-probabilities)
        }

    def draw(self) -> Pillow.Image:
        overlay_bgr = draw_overlay(self.read_preview(), [self.prediction])
        return Pillow.fromarray(np.ascontiguousarray(overlay_bgr[..., ::-1]))


class ResultStream(Iterator[ResultT]):
    """An iterator that computes results as they are consumed."""

    def __init__(self, results: Iterable[ResultT]) -> None:
        self._results = iter(results)
        self._prefetched: deque[ResultT] = deque()
        self._consumed_rows: list[dict[str, Any]] = []

    def __next__(self) -> ResultT:
        result = self._prefetched.popleft() if self._prefetched else next(self._results)
        self._consumed_rows.append(result.to_dict())
        return result

    def to_dataframe(self) -> pandas.DataFrame:
        """Return a row for every result, including those already consumed."""
        deque(self, maxlen=0)
        return to_dataframe(self._consumed_rows)

    def _repr_html_(self) -> str:
        """Show the first rows without consuming them."""
        missing_count = PREVIEW_ROW_COUNT + 1 - len(self._consumed_rows) - len(self._prefetched)
        self._prefetched.extend(islice(self._results, max(missing_count, 0)))
        rows = self._consumed_rows[: PREVIEW_ROW_COUNT + 1]
        rows += [result.to_dict() for result in self._prefetched]
        filled_keys = (key for row in rows for key, value in row.items() if value not in (None, []))
        keys = [key for key in dict.fromkeys(filled_keys) if key != "bundle_sha256"]
        lines = ["".join(f"<th>{key}</th>" for key in keys)] + [
            "".join(f"<td>{html.escape(str(row.get(key)))}</td>" for key in keys)
            for row in rows[:PREVIEW_ROW_COUNT]
        ]
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        note = "<p>More rows follow: call .to_dataframe().</p>"
        return f"<table>{table}</table>{note if len(rows) > PREVIEW_ROW_COUNT else ''}"


def to_dataframe(results: Iterable[Finding | Mapping[str, Any]]) -> pandas.DataFrame:
    """Return a pandas DataFrame of `results`, with the keys of `--json` as its columns."""
    try:
        import pandas
    except ImportError as error:
        raise create_missing_extra_error("a DataFrame", "notebook") from error
    if isinstance(results, ResultStream):
        return results.to_dataframe()
    return pandas.DataFrame(
        [result.to_dict() if isinstance(result, Finding) else result for result in results]
    )
