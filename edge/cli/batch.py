"""Run `grade` or `diagnose` over many files: progress, resuming, `--meta`, and the exit code."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import typer

from edge.cli.journal import ResumeJournal
from edge.cli.output import escape_unprintable, flatten_value, print_rows, show_progress
from edge.errors import EdgeError, format_name_list
from edge.evaluation.metadata import MetadataTable
from edge.field.media import find_media_files, read_media
from edge.field.recordings import is_log, is_recording
from edge.files.tables import Row, write_table
from edge.imaging.sources import ImageSource, list_image_sources
from edge.perception.overlay_writer import OverlayWriter
from edge.perception.provenance import PROVENANCE_KEYS
from edge.perception.results import Diagnosis
from edge.perception.runner import JobRunner
from edge.perception.segmentation.scale import GBT

MIN_PROGRESS_FILES = 20  # loading the progress bar takes as long as a few photos


@dataclass(frozen=True)
class BatchOptions:
    paths: list[Path]
    every_s: float = 0.0
    overlay_directory: Path | None = None
    output_path: Path | None = None
    metadata_path: Path | None = None
    group_columns: str | None = None
    figure_path: Path = Path("edge-summary.png")
    as_json: bool = False
    as_csv: bool = False


class BatchProcessor:
    def __init__(self, runner: JobRunner, options: BatchOptions, settings: object = None) -> None:
        """`settings` holds the other inputs that affect the rows, and keys the resume journal."""
        if options.group_columns and not options.metadata_path:
            raise EdgeError("--by needs --meta, the CSV that has those columns")
        if options.output_path and options.output_path.exists():
            raise EdgeError(
                f"{options.output_path}: exists already; choose another --out, or remove it first"
            )
        self._runner = replace(runner, draws_overlays=bool(options.overlay_directory))
        self._options = options
        self._provenance = runner.get_provenance()
        self._settings = [settings, runner.job.name, runner.model.precision, runner.area_reference]
        self._settings += [self._provenance, options.overlay_directory]
        self._metadata = MetadataTable(options.metadata_path) if options.metadata_path else None
        self._media_paths = find_media_files(options.paths)
        self._blank_row = dict.fromkeys(self._list_keys())
        self._has_failed = False

    def run(self) -> None:
        """Print the rows or their summary, and exit with 1 if any image or sheet failed."""
        options = self._options
        rows: Iterable[Row] = self.generate_rows()
        is_machine_readable = options.as_json or options.as_csv
        if is_machine_readable or options.output_path or options.group_columns:
            rows = _report_errors(rows)
        if options.group_columns:
            rows = self._build_summary(rows)
        if is_machine_readable:
            print_rows(rows, options.as_json, options.as_csv)
        else:
            table_rows = list(map(_format_terminal_row, rows))
            print_rows(table_rows if options.group_columns or not options.output_path else [])
            model = self._runner.model
            summary = f"Ran {model.manifest.name}, {model.precision} on {model.runtime}."
            print(escape_unprintable(summary), file=sys.stderr)
        raise typer.Exit(int(self._has_failed))

    def generate_rows(self) -> Iterator[Row]:
        output_path = self._options.output_path
        output_rows = []
        with ExitStack() as stack:
            journal = None
            if output_path:
                journal = stack.enter_context(closing(ResumeJournal(output_path, self._settings)))
            for image_rows in self._process_images(journal):
                self._has_failed |= any(row["status"] == "error" for row in image_rows)
                for row in self._join_metadata(image_rows):
                    if output_path:
                        output_rows.append(
                            {key: flatten_value(value) for key, value in row.items()}
                        )
                    yield row
            if output_path and journal:
                write_table(output_path, output_rows)
                journal.delete()
                print(
                    escape_unprintable(f"Wrote {len(output_rows)} rows to {output_path}."),
                    file=sys.stderr,
                )
        if self._metadata:
            self._report_unmatched(self._metadata)

    def _list_keys(self) -> list[str]:
        """Return the keys of every row. A CSV's header needs them before the first result."""
        keys = list(self._runner.job.finding(status="error").to_dict())
        paths = self._media_paths
        if self._runner.area_reference:
            keys += ["leaf_area_cm2", "lesion_area_cm2"]
        if any(len(list_image_sources(path)) > 1 for path in paths):
            keys.append("page")
        if any(map(is_log, paths)):
            keys.append("camera")
        if any(map(is_recording, paths)):
            keys += ["frame", "time_s"]
        return keys

    def _process_images(self, journal: ResumeJournal | None) -> Iterator[list[Row]]:
        options = self._options
        stored_rows: dict[ImageSource, list[Row]] = {}

        def has_stored_rows(source: ImageSource) -> bool:
            # A video's overlay is written in one piece, so it needs every frame again.
            is_resumable = source.is_photo_file or not options.overlay_directory
            if journal and is_resumable and (rows := journal.find_rows(source)):
                stored_rows[source] = rows
            return source in stored_rows

        results = self._runner.process_all(self._read_sources(), has_stored_rows)
        if options.overlay_directory:
            results = OverlayWriter(options.overlay_directory, options.paths).write_overlays(
                results
            )
        for result in results:
            if result.source in stored_rows:
                yield [self._blank_row | dict(row) for row in stored_rows.pop(result.source)]
                continue
            rows: list[Row] = [
                self._blank_row | prediction.finding.to_dict() for prediction in result.predictions
            ]
            if journal and all(row["status"] != "error" for row in rows):
                journal.add_rows(result.source, rows)
            yield rows

    def _read_sources(self) -> Iterator[ImageSource]:
        paths = self._media_paths
        with ExitStack() as stack:
            update_progress = None
            if len(paths) > MIN_PROGRESS_FILES or "frame" in self._blank_row:
                update_progress = stack.enter_context(show_progress("Files", len(paths)))
            for index, path in enumerate(paths):
                for source in read_media(path, self._options.every_s):
                    if update_progress:
                        update_progress(
                            index, "" if source.time_s is None else f"at {source.time_s:.0f} s"
                        )
                    yield source

    def _join_metadata(self, image_rows: list[Row]) -> list[Row]:
        rows: list[Row] = [{**row, **self._provenance} for row in image_rows]
        joined_rows = self._metadata.join_rows(rows) if self._metadata else rows
        return [
            {key: value for key, value in row.items() if key not in self._provenance}
            | self._provenance
            for row in joined_rows
        ]

    def _build_summary(self, rows: Iterable[Row]) -> list[Row]:
        from edge.evaluation import summaries, trial_data, trial_figures

        metadata = self._metadata
        assert metadata is not None
        figure_path = self._options.figure_path
        trial_figures.check_figure_path(figure_path)

        def get_keys(columns: Iterable[str | None]) -> list[str]:
            result = self._blank_row | self._provenance
            return [metadata.get_key(column, result) for column in columns if column]

        unit_names = (trial_data.BLOCK, trial_data.REPLICATE, trial_data.PLOT)
        plot_keys = get_keys(metadata.table.find_column(*names) for names in unit_names)
        if plot_keys:
            plot_keys = get_keys([metadata.table.find_column(*trial_data.TREATMENT)]) + plot_keys
        group_keys = get_keys(metadata.resolve_group_columns(self._options.group_columns or ""))
        grouping = summaries.Grouping(group_keys, plot_keys)
        manifest = self._runner.model.manifest
        provenance = self._provenance
        if issubclass(self._runner.job.finding, Diagnosis):
            summary = summaries.summarize_diagnoses(
                rows, grouping, manifest.classes, manifest.healthy_classes
            )
        else:
            summary = summaries.summarize_grades(rows, grouping, manifest.thresholds.healthy_pct)
            provenance = provenance | {"scale": GBT.describe()}  # that of the disease index
        trial_figures.save_figure(trial_figures.draw_summary(summary, group_keys), figure_path)
        print(escape_unprintable(f"Picture: {figure_path}"), file=sys.stderr)
        return [row | provenance for row in summary]

    def _report_unmatched(self, metadata: MetadataTable) -> None:
        _print_names(f"no row in {metadata.table.path} for", metadata.unlisted)
        _print_names(
            f"no photo for these rows of {metadata.table.path}", metadata.list_unused_files()
        )
        for mismatch in dict.fromkeys(metadata.mismatches):
            self._has_failed = True
            advice = "the columns that differ between its rows are left empty; see its --overlay"
            print(escape_unprintable(f"edge: {mismatch}, so {advice}"), file=sys.stderr)


def _format_terminal_row(row: Row) -> Row:
    """Return `row` for a terminal, without the columns that are only useful to programs."""
    terminal_row: dict[str, Any] = {
        key: value for key, value in row.items() if key not in (*PROVENANCE_KEYS, "steps")
    }
    if isinstance(leaves := terminal_row.get("leaves"), list):
        terminal_row["leaves"] = {
            leaf["leaf"]: leaf["label"] or leaf["status"] for leaf in leaves
        } or None
    return terminal_row


def _report_errors(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        if row["status"] == "error":
            print(escape_unprintable(f"edge: {row['path']}: {row['message']}"), file=sys.stderr)
        yield row


def _print_names(title: str, names: Sequence[str]) -> None:
    if names := list(dict.fromkeys(names)):
        print(escape_unprintable(f"edge: {title}: {format_name_list(names)}"), file=sys.stderr)
