"""One self-contained HTML file: the spray record, and each block's maps, findings and photos."""

from __future__ import annotations

import base64
import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import jinja2
import numpy as np

from edge.field.entries import PhotoEntry
from edge.field.maps import findings
from edge.field.maps.blocks import Block
from edge.field.maps.figures import SEVERITY_COLORMAP, BlockFigures, ColourScale
from edge.field.maps.passes import UNDATED, Pass
from edge.field.photo_masks import render_marked_photo
from edge.files.tables import Row

# For each block.
MAX_PHOTOS = 12
MAX_FINDINGS_PER_DATE = 30
MAX_UNSEEN_SPANS = 100
MIN_SCALE_MAXIMUM = 10.0
PHOTO_SIZE = 640


@dataclass(frozen=True)
class _ReportPhoto:
    number: int
    entry: PhotoEntry
    location: findings.Location
    jpeg: bytes


@dataclass(frozen=True)
class _Map:
    title: str
    scale: ColourScale
    png: bytes


def write_report(
    blocks: Sequence[Block], record: Sequence[Row], warnings: Sequence[str], path: Path
) -> None:
    passes = [pass_ for block in blocks for pass_ in block.passes]
    run_letters = _assign_run_letters(passes)

    def format_row(pass_: Pass, row: int) -> str:
        return f"{run_letters[pass_.machine, pass_.run]}{row}" if row else "turn"

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    severity_scale, rate_scale = _create_scales(passes)
    stream = environment.get_template("report.html").stream(
        machines=sorted({pass_.machine for pass_ in passes}),
        warnings=warnings,
        record=record,
        blocks=(_describe_block(block, severity_scale, rate_scale, format_row) for block in blocks),
        runs=list({(pass_.machine, pass_.run, pass_.date): pass_ for pass_ in passes}.values()),
        run_letters=run_letters,
        format_row=format_row,
    )
    stream.dump(str(path), encoding="utf-8", errors="replace")


def _assign_run_letters(passes: Sequence[Pass]) -> dict[tuple[str, str], str]:
    """Name runs A to Z, then AA, since each counts its rows from 1. A single run gets none."""
    runs = dict.fromkeys(((pass_.machine, pass_.run) for pass_ in passes), "")
    if len(runs) > 1:
        for number, run in enumerate(runs, 1):
            while number:
                number, index = divmod(number - 1, len(ascii_uppercase))
                runs[run] = ascii_uppercase[index] + runs[run]
    return runs


def _create_scales(passes: Sequence[Pass]) -> tuple[ColourScale, ColourScale]:
    """Return one scale for all severity maps and one for all rate maps."""
    max_severity_pct = max(np.nan_to_num(pass_.stretches.severity_pct).max() for pass_ in passes)
    # A reported rate can spike where the machine nearly stood.
    max_l_ha = max(np.percentile(pass_.stretches.rate_l_ha, 99.9) for pass_ in passes)
    return (
        ColourScale(
            "severity, %", SEVERITY_COLORMAP, 0, max(float(max_severity_pct), MIN_SCALE_MAXIMUM)
        ),
        ColourScale("L/ha", "viridis", 0, max(float(max_l_ha), MIN_SCALE_MAXIMUM)),
    )


def _describe_block(
    block: Block,
    severity_scale: ColourScale,
    rate_scale: ColourScale,
    format_row: Callable[[Pass, int], str],
) -> dict[str, Any]:
    figures = BlockFigures(block, format_row)
    photos = list(_select_photos(block))
    dates = [date for date in block.passes_by_date if date != UNDATED]
    unseen = [span for pass_ in block.passes for span in findings.find_unseen_spans(pass_)]
    return {
        "name": block.name,
        "is_by_distance": figures.is_by_distance,
        "unpositioned_m": sum(
            pass_.stretches.lengths_m[~pass_.stretches.has_position].sum() for pass_ in block.passes
        ),
        "maps": _draw_maps(block, figures, photos, severity_scale, rate_scale),
        "dates": dates,
        "change": figures.draw_change(dates[0], dates[-1]) if len(dates) > 1 else None,
        "findings": {
            date: _select_findings(passes) for date, passes in block.passes_by_date.items()
        },
        "rows": [(pass_, findings.summarize_rows(pass_)) for pass_ in block.passes],
        "unseen": heapq.nlargest(MAX_UNSEEN_SPANS, unseen, key=lambda span: span.length_m),
        "unseen_count": len(unseen),
        "unseen_m": sum(span.length_m for span in unseen),
        "photos": photos,
    }


def _draw_maps(
    block: Block,
    figures: BlockFigures,
    photos: Sequence[_ReportPhoto],
    severity_scale: ColourScale,
    rate_scale: ColourScale,
) -> Iterator[_Map]:
    for date, passes in block.passes_by_date.items():
        markers = {
            photo.number: photo.location for photo in photos if photo.location.pass_.date == date
        }
        png = figures.draw_severity(date, severity_scale, markers)
        yield _Map(f"Severity, {date}", severity_scale, png)
        if any(pass_.application.used_l for pass_ in passes):
            is_commanded = any(pass_.application.unreported_l for pass_ in passes)
            title = f"Rate as {'commanded' if is_commanded else 'applied'}, {date}"
            yield _Map(title, rate_scale, figures.draw_rate(date, rate_scale))


def _select_findings(passes: Sequence[Pass]) -> tuple[list[findings.DiseasedSpan], int]:
    """Return the most severe diseased spans of `passes`, and how many there are in all."""
    spans = [span for pass_ in passes for span in findings.find_diseased_spans(pass_)]
    return heapq.nlargest(MAX_FINDINGS_PER_DATE, spans, lambda span: span.severity_pct), len(spans)


def _select_photos(block: Block) -> Iterator[_ReportPhoto]:
    candidates = [(photo, pass_) for pass_ in block.passes for photo in pass_.photos]
    candidates.sort(key=lambda candidate: -(candidate[0].entry.severity_pct or 0))
    number = 0
    for photo, pass_ in candidates:
        if number < MAX_PHOTOS and (jpeg := render_marked_photo(photo.path, PHOTO_SIZE)):
            number += 1
            location = findings.locate_photo(pass_, photo.entry.camera, photo.entry.distance_m)
            yield _ReportPhoto(number, photo.entry, location, jpeg)
