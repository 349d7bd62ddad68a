"""Overrides a model's grades with the labels that `edge label` stored."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.arrays import Grid, Image
from edge.datasets import label_files
from edge.datasets.label_masks import IGNORE, MaskLabel, get_outline_channel
from edge.errors import EdgeError
from edge.imaging.transforms import crop_to_box, resize_bilinear
from edge.inference.model import Model
from edge.perception.results import LEAF, CanopyGrade, LeafGrade, Prediction
from edge.perception.segmentation.label_figures import LabelledRegion, match_boxes, measure_label
from edge.perception.segmentation.leaves import count_lesions
from edge.perception.segmentation.region_marks import RegionMarks, read_region_marks
from edge.perception.segmentation.scale import SeverityScale, get_bundle_scale
from edge.perception.segmentation.sheets import compute_reading_order

LeafPrediction = Prediction[LeafGrade]


def apply_leaf_label(
    model: Model,
    image_path: Path,
    image_bgr: Image,
    predictions: list[LeafPrediction],
    scale: SeverityScale | None,
) -> list[LeafPrediction]:
    """Return `predictions` with the image's labelled figures, where those differ.

    An unreadable label gives this image the status `error`: its correction is unknown.
    """
    try:
        label = _read_gradable_label(image_path)
    except EdgeError as error:
        return [Prediction(LeafGrade(status="error", message=str(error)))]
    scale = scale or get_bundle_scale(model.manifest)
    if isinstance(label, RegionMarks):
        return apply_region_marks(label, image_bgr, predictions, scale)
    if label is None or label.kind == "canopy":
        return predictions
    if label.kind == "sheet":
        return _correct_sheet(predictions, label, scale)
    regions = measure_label(label)
    prediction = predictions[0] if len(predictions) == 1 else None
    return [_correct_leaf(prediction, regions[0] if regions else None, scale)]


def apply_canopy_label(
    model: Model, image_path: Path, image_bgr: Image, predictions: list[Prediction[CanopyGrade]]
) -> list[Prediction[CanopyGrade]]:
    """Return `predictions` with the figures of the image's canopy label, where those differ."""
    try:
        label = _read_gradable_label(image_path)
    except EdgeError as error:
        return [Prediction(CanopyGrade(status="error", message=str(error)))]
    if not isinstance(label, MaskLabel) or label.kind != "canopy":
        return predictions
    predicted = predictions[0].finding
    corrected = Prediction(CanopyGrade(status="no_leaf", corrected=True))
    for region in measure_label(label):
        finding = CanopyGrade(
            status="ok",
            canopy_cover=region.figures.canopy_cover,
            severity_pct=region.figures.severity_pct,
            corrected=True,
        )
        corrected = Prediction(finding, region.areas)
    same_cover = corrected.finding.canopy_cover == predicted.canopy_cover
    same_severity = corrected.finding.severity_pct == predicted.severity_pct
    return predictions if same_cover and same_severity else [corrected]


def apply_region_marks(
    marks: RegionMarks, image_bgr: Image, predictions: list[LeafPrediction], scale: SeverityScale
) -> list[LeafPrediction]:
    """Give each leaf with version 1 marks its stored severity, with no noise floor."""
    corrected = []
    for prediction in predictions:
        if marked_leaf := marks.find_leaf(prediction.box):
            areas = {}
            if (leaf := prediction.areas.get(LEAF)) is not None:
                crop_bgr = crop_to_box(image_bgr, prediction.box)
                areas = {LEAF: leaf, "lesion": marked_leaf.compute_lesion_mask(crop_bgr, leaf)}
            finding = LeafGrade(
                status="ok",
                severity_pct=marked_leaf.severity_pct,
                grade=scale.grade(marked_leaf.severity_pct),
                lesion_count=count_lesions(areas[LEAF], areas["lesion"]) if areas else None,
                leaf=prediction.finding.leaf,
                corrected=True,
            )
            prediction = Prediction(finding, areas, prediction.box)
        corrected.append(prediction)
    return corrected


def _read_gradable_label(image_path: Path) -> MaskLabel | RegionMarks | None:
    """Return the image's label, unless it is set aside or lacks the outline or the lesions."""
    label_path = label_files.find_label_path(image_path)
    if label_path is None:
        return None
    header = label_files.read_header(label_path)
    if header.version == 1:
        return read_region_marks(label_path)
    required_channels = {get_outline_channel(header.kind), "lesion"}
    if header.status == "set_aside" or not required_channels <= set(header.labelled_channels):
        return None
    return label_files.read_mask_label(image_path, label_path)


def _correct_sheet(
    predictions: list[LeafPrediction], label: MaskLabel, scale: SeverityScale
) -> list[LeafPrediction]:
    """An erased leaf keeps its row and number. An added leaf renumbers the sheet."""
    regions = measure_label(label)
    matches = match_boxes(
        [region.box for region in regions], [prediction.box for prediction in predictions]
    )
    matched_regions = {index: regions[region_index] for region_index, index in matches.items()}
    outline = label.get_mask("subject_leaf") & ~label.get_mask(IGNORE)
    corrected = [
        _correct_leaf(prediction, matched_regions.get(index), scale)
        if index in matched_regions or not _is_covered(prediction, outline)
        else prediction
        for index, prediction in enumerate(predictions)
    ]
    added = [region for index, region in enumerate(regions) if index not in matches]
    if not added:
        return corrected
    corrected += [_correct_leaf(None, region, scale) for region in added]
    corners = np.rint(10_000 * np.array([leaf.box for leaf in corrected])).astype(int).tolist()
    order = compute_reading_order([(x0, y0, x1 - x0, y1 - y0) for x0, y0, x1, y1 in corners])
    return [
        replace(corrected[index], finding=replace(corrected[index].finding, leaf=number))
        for number, index in enumerate(order, 1)
    ]


def _is_covered(prediction: LeafPrediction, outline: Grid) -> bool:
    """Return whether the predicted leaf was left in `outline`, if only as part of another."""
    if LEAF not in prediction.areas:
        return False
    window = crop_to_box(outline, prediction.box)
    leaf = resize_bilinear(prediction.areas[LEAF].astype(np.float32), window.shape)
    return bool(leaf[window].sum() > 0.25 * leaf.sum())


def _correct_leaf(
    prediction: LeafPrediction | None, region: LabelledRegion | None, scale: SeverityScale
) -> LeafPrediction:
    predicted = prediction.finding if prediction else LeafGrade(status="ok")
    if region is None:
        if prediction and predicted.severity_pct is None:
            return prediction
        finding = LeafGrade(status="no_leaf", leaf=predicted.leaf, corrected=True)
        return Prediction(finding, box=prediction.box) if prediction else Prediction(finding)
    figures = region.figures
    grade = scale.grade(figures.severity_pct, figures.healthy_pct)
    is_unchanged = (figures.severity_pct, grade) == (predicted.severity_pct, predicted.grade)
    if prediction and region.has_model_figures and is_unchanged:
        return prediction
    finding = LeafGrade(
        status="ok",
        severity_pct=figures.severity_pct,
        grade=grade,
        lesion_count=figures.lesion_count,
        leaf=predicted.leaf,
        corrected=True,
    )
    return Prediction(finding, region.areas, region.box)
