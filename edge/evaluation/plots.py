"""Plots of evaluation results. No window is ever opened, and users' text is never read as TeX."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from edge.evaluation.metrics import NO_ANSWER
from edge.evaluation.report import Report
from edge.imaging.reader import read_image
from edge.imaging.transforms import resize_antialiased
from edge.perception.segmentation.scale import GBT

matplotlib.rcParams.update({"text.parse_math": False, "figure.constrained_layout.use": True})
warnings.filterwarnings("ignore", "Glyph .* missing from")  # it is drawn as a box
MAX_ERROR_IMAGES = 12


def save_figures(reports: Sequence[Report], directory: Path) -> list[Path]:
    """Save the plots that suit `reports`, pooled, in `directory`, and return their paths."""
    reports = [report for report in reports if report.classes]
    if not reports:
        return []
    figures = {"confusion": plot_confusion(reports), "mistakes": plot_errors(reports)}
    if all("true_pct" in report.outcomes for report in reports):
        figures["agreement"] = plot_agreement(
            _concatenate_outcome(reports, "true_pct"), _concatenate_outcome(reports, "found_pct")
        )
    elif "odds" in reports[0].outcomes:
        figures["precision-recall"] = plot_precision_recall(reports)
    directory.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(directory / f"{name}.png")
    return [directory / f"{name}.png" for name in figures]


def plot_confusion(reports: Sequence[Report]) -> Figure:
    matrix = np.sum([report.confusion() for report in reports], axis=0)
    names = reports[0].classes
    matrix = matrix if matrix[:, -1].any() else matrix[:, :-1]
    figure = Figure((3.5 + 0.35 * len(names),) * 2)
    axes = figure.subplots()
    fractions = matrix / matrix.sum(axis=1, keepdims=True).clip(min=1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(matrix), strict=True):
        text_colour = "white" if fractions[row, column] > 0.6 else "black"
        axes.text(
            column, row, matrix[row, column], ha="center", va="center", color=text_colour, size=8
        )
    axes.set_xticks(range(matrix.shape[1]), [*names, "no answer"][: matrix.shape[1]], rotation=90)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="found", ylabel="true")
    return figure


def plot_agreement(true_pct: Any, predicted_pct: Any) -> Figure:
    figure = Figure((5, 5))
    limit_pct = 1.05 * max(*true_pct, *predicted_pct, 5)
    axes = figure.subplots()
    axes.plot([0, limit_pct], [0, limit_pct], color="grey")
    axes.scatter(true_pct, predicted_pct)
    axes.set_xticks(GBT.edges_pct, minor=True)
    axes.set_yticks(GBT.edges_pct, minor=True)
    axes.grid(which="minor", linestyle=":")
    axes.set(
        xlabel="true severity, %",
        ylabel="found severity, %",
        xlim=(0, limit_pct),
        ylim=(0, limit_pct),
    )
    return figure


def plot_precision_recall(reports: Sequence[Report]) -> Figure:
    from sklearn.metrics import precision_recall_curve

    truth = _concatenate_outcome(reports, "truth")
    probabilities = _concatenate_outcome(reports, "odds")
    figure = Figure((8, 5))
    axes = figure.subplots()
    for index in np.unique(truth):
        precision, recall, _ = precision_recall_curve(truth == index, probabilities[:, index])
        axes.step(recall, precision, where="post", label=f" {reports[0].classes[index]}")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    figure.legend(loc="outside right upper", fontsize="x-small")
    return figure


def plot_errors(reports: Sequence[Report]) -> Figure:
    """Show the most confident wrong labels, or the largest grade errors."""
    names = reports[0].classes
    truth = _concatenate_outcome(reports, "truth")
    predicted = _concatenate_outcome(reports, "found")
    paths = [Path(finding.path or "") for report in reports for finding in report.findings]
    if "odds" in reports[0].outcomes:
        error_sizes = _concatenate_outcome(reports, "odds").max(axis=1) * (predicted != truth)
        captions = [f"{value:.2f}" for value in error_sizes]
    else:
        predicted_pct = _concatenate_outcome(reports, "found_pct")
        error_sizes = abs(predicted - truth)
        captions = [f"{value:.0f}%" for value in predicted_pct]
    worst_indices = [
        index
        for index in np.argsort(-error_sizes, kind="stable")[:MAX_ERROR_IMAGES]
        if error_sizes[index]
    ]
    class_names = {NO_ANSWER: "no answer", **dict(enumerate(names))}
    return plot_gallery(
        [
            (
                paths[index],
                f"is {names[truth[index]]}\n"
                f"called {class_names[predicted[index]]}, {captions[index]}",
            )
            for index in worst_indices
        ]
    )


def plot_gallery(images: Sequence[tuple[Path | Any, str]], columns: int = 4) -> Figure:
    """Plot `images`, each a path or a BGR array with its title, in `columns` columns."""
    row_count = max(-(-len(images) // columns), 1)
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):  # slow on many panels
        figure = Figure((2.6 * columns, 2.9 * row_count))
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.18 / row_count, 0.05, 0.3)
    for position, (image, title) in enumerate(images, 1):
        image_bgr = read_image(image, 224) if isinstance(image, Path) else image
        axes = figure.add_subplot(row_count, columns, position)
        axes.imshow(resize_antialiased(image_bgr, (224, 224))[..., ::-1])
        axes.set_title(f"{image.name}\n{title}" if isinstance(image, Path) else title, size=7)
        axes.axis("off")
    return figure


def plot_curves(rows: Sequence[Mapping[str, float]]) -> Figure:
    """Plot each column of `rows` against the column `step`."""
    names = list(dict.fromkeys(name for row in rows for name in row if name != "step"))
    figure = Figure((7, 2 * max(len(names), 1)))
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(len(names), 1, position, title=name, xlabel="step")
        axes.plot(
            *zip(*[(row["step"], row[name]) for row in rows if name in row], strict=True), ".-"
        )
    return figure


def _concatenate_outcome(reports: Sequence[Report], name: str) -> Any:
    return np.concatenate([report.outcomes[name] for report in reports])
