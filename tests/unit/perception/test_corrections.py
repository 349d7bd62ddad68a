import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from support.mask_labels import accept_proposal, create_box_mask, write_label
from support.synthetic_leaves import GREEN, draw_striped_leaf, segment_by_colour

import edge
from edge.datasets.label_files import list_labelled_images
from edge.inference.backend import BlockingBackend
from edge.perception.segmentation.prelabelling import propose_label

RELEASED_MARKS = Path(__file__).parents[2] / "fixtures/0.2.0/marked_leaves"
RELEASED_MASK_LABELS = Path(__file__).parents[2] / "fixtures/0.3.0/mask_labels"
LEAF = create_box_mask((400, 400), 100, 300, 100, 300)
HALF_LESION = {"subject_leaf": LEAF, "lesion": create_box_mask((400, 400), 100, 200, 100, 300)}


def write_image(path, image_bgr):
    cv2.imwrite(str(path), image_bgr)
    return path


@pytest.fixture(scope="module")
def soft_model(stub_model):
    """A model whose lesion probabilities never reach 0.5."""

    def compute_masks(images):
        return {"mask": segment_by_colour(images)["mask"] * np.float32([1, 1, 0.4, 1])}

    return replace(stub_model, network=lambda _: BlockingBackend(compute_masks))


@pytest.mark.parametrize("canopy", [False, True])
@pytest.mark.parametrize(("mildew", "other"), [(0.0, 0.0), (0.01, 0.0), (0.3, 0.0), (0.1, 0.3)])
def test_accepted_proposal_changes_no_result(tmp_path, soft_model, mildew, other, canopy):
    image_path = write_image(tmp_path / "a.png", draw_striped_leaf(mildew, other))
    expected = list(edge.grade(image_path, bundle=soft_model, canopy=canopy))
    accept_proposal(soft_model, image_path, "canopy" if canopy else "leaf")
    assert list(edge.grade(image_path, bundle=soft_model, canopy=canopy)) == expected


def test_released_mask_label_keeps_its_severity(stub_model):
    """The label has a lesion of 10 × 20 pixels on a leaf of 40 × 50."""
    [leaf] = edge.grade(RELEASED_MASK_LABELS, bundle=stub_model)
    assert (leaf.corrected, leaf.severity_pct, leaf.lesion_count) == (True, 10.0, 1)


def test_proposed_lesion_area_equals_the_models_severity(tmp_path, soft_model):
    image_path = write_image(tmp_path / "a.png", draw_striped_leaf(0.3))
    [grade] = edge.grade(image_path, bundle=soft_model)
    label = propose_label(soft_model, image_path)
    area_pct = 100 * label.get_mask("lesion").sum() / label.get_mask("subject_leaf").sum()
    assert area_pct == pytest.approx(grade.severity_pct, abs=0.01)
    assert area_pct > 5


def test_accepted_figure_overrides_another_model(tmp_path, stub_model, soft_model):
    image_path = write_image(tmp_path / "a.png", draw_striped_leaf(0.3))
    [accepted] = edge.grade(image_path, bundle=stub_model)
    accept_proposal(stub_model, image_path)
    [grade] = edge.grade(image_path, bundle=soft_model)
    assert (grade.severity_pct, grade.corrected) == (accepted.severity_pct, True)


def test_many_small_leaves_are_proposed_as_a_canopy(tmp_path, stub_model):
    image_bgr = np.random.default_rng(0).integers(90, 256, (360, 480, 3), dtype=np.uint8)
    image_bgr[..., 0] = image_bgr.max(axis=-1)
    image_bgr = cv2.resize(image_bgr[:18, :24], (480, 360))
    for y, x in np.ndindex(6, 8):
        cv2.circle(image_bgr, (60 * x + 30, 60 * y + 30), 24, GREEN, cv2.FILLED)
    label = propose_label(stub_model, write_image(tmp_path / "a.png", image_bgr))
    assert label.kind == "canopy"


def test_correction_survives_renaming(tmp_path, stub_model):
    image_path = write_image(tmp_path / "a.png", draw_striped_leaf(0.1))
    write_label(image_path, HALF_LESION)
    [grade] = edge.grade(image_path.rename(tmp_path / "b.png"), bundle=stub_model)
    assert (grade.severity_pct, grade.grade, grade.corrected) == (50.0, 5, True)


def test_canopy_label_corrects_cover_and_severity(tmp_path, stub_model):
    image_path = write_image(tmp_path / "a.png", draw_striped_leaf(0.1))
    ignored = create_box_mask((400, 400), 200, 400, 0, 400)
    masks = {"foliage": LEAF, "lesion": HALF_LESION["lesion"], "ignore": ignored}
    write_label(image_path, masks, kind="canopy")
    [grade] = edge.grade(image_path, bundle=stub_model, canopy=True)
    assert (grade.severity_pct, grade.canopy_cover, grade.corrected) == (100.0, 0.25, True)


@pytest.mark.parametrize(
    "options", [{"status": "set_aside"}, {"labelled_channels": ("subject_leaf",)}]
)
def test_label_without_usable_lesions_is_not_applied(tmp_path, stub_model, options):
    image_path = write_image(tmp_path / "a.png", draw_striped_leaf(0.1))
    write_label(image_path, HALF_LESION, **options)
    assert not next(edge.grade(image_path, bundle=stub_model)).corrected


def test_damaged_label_fails_only_its_own_image(tmp_path, stub_model):
    write_label(write_image(tmp_path / "a.png", draw_striped_leaf(0.1)), HALF_LESION).write_text(
        "{"
    )
    write_image(tmp_path / "b.png", draw_striped_leaf(0.2))
    first, second = edge.grade(tmp_path, bundle=stub_model)
    assert first.status == "error"
    assert second.status == "ok"
    assert "a.png.json: damaged label file" in first.message


def test_saving_keeps_the_label_of_a_renamed_image_that_had_the_name(tmp_path, stub_model):
    write_label(write_image(tmp_path / "a.png", draw_striped_leaf(0.1)), HALF_LESION)
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    accept_proposal(stub_model, write_image(tmp_path / "a.png", draw_striped_leaf(0.2)))
    assert len(list_labelled_images(tmp_path)) == 2
    assert next(edge.grade(tmp_path / "b.png", bundle=stub_model)).severity_pct == 50.0


def write_sheet(directory, drawn_columns, labelled_columns):
    """Draw leaves in some of three columns, and label others with 50% of lesion."""
    blank = np.full_like(draw_striped_leaf(0), 235)
    image_bgr = np.hstack(
        [draw_striped_leaf(0.1) if index in drawn_columns else blank for index in range(3)]
    )
    masks = {
        name: np.hstack([mask & (index in labelled_columns) for index in range(3)])
        for name, mask in HALF_LESION.items()
    }
    write_label(write_image(directory / "sheet.png", image_bgr), masks, kind="sheet")


def test_leaf_erased_from_a_sheet_keeps_its_number(tmp_path, stub_model):
    write_sheet(tmp_path, drawn_columns=(0, 1, 2), labelled_columns=(0, 2))
    rows = [(grade.leaf, grade.severity_pct) for grade in edge.grade(tmp_path, bundle=stub_model)]
    assert rows == [(1, 50.0), (2, None), (3, 50.0)]


def test_leaf_added_to_a_sheet_is_numbered_in_reading_order(tmp_path, stub_model):
    write_sheet(tmp_path, drawn_columns=(0, 2), labelled_columns=(0, 1))
    rows = [(grade.leaf, grade.severity_pct) for grade in edge.grade(tmp_path, bundle=stub_model)]
    assert rows == [(1, 50.0), (2, 50.0), (3, None)]


def test_marks_of_release_0_2_0_give_its_grades_after_renaming(tmp_path, stub_model):
    directory = shutil.copytree(RELEASED_MARKS, tmp_path / "leaves")
    (directory / "leaf.jpg").rename(directory / "renamed.jpg")
    grades = [grade for grade in edge.grade(directory, bundle=stub_model) if grade.corrected]
    rows = [(grade.leaf, grade.severity_pct, grade.grade) for grade in grades]
    assert rows == [(1, 26.5, 5), (2, 42.0, 5)]
