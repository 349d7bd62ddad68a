import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic_leaves import GREEN, YELLOW
from support.synthetic_sheets import arrange_cells, draw_blank_cell, draw_cell

import edge
from edge.imaging.reader import read_image
from edge.perception.segmentation.leaves import MIN_DECODE_SIDE_PX
from edge.perception.segmentation.sheets import compute_reading_order, find_sheet

SEVERITIES_PCT = [10, 20, 30, 40, 50, 60]
CARDS_BGR = {
    "white": (235, 235, 235),
    "grey": (125, 125, 125),
    "black": (22, 22, 22),
    "blue": (190, 110, 40),
    "navy": (80, 35, 20),
    "red": (40, 40, 190),
    "pink": (190, 160, 240),
    "green": (120, 200, 50),
}


def grade_severities(image_bgr, model):
    return [leaf.severity_pct for leaf in edge.grade(image_bgr, bundle=model, channel_order="bgr")]


@pytest.mark.parametrize("card_bgr", CARDS_BGR.values(), ids=CARDS_BGR)
def test_each_leaf_is_graded_on_any_card_colour(stub_model, card_bgr):
    sheet_bgr = arrange_cells([draw_cell(pct, card_bgr) for pct in (20, 0, 45)])
    assert grade_severities(sheet_bgr, stub_model) == pytest.approx([20, 0, 45], abs=2)


def test_leaves_on_lesion_coloured_card_are_unsure(stub_model):
    sheet_bgr = arrange_cells([draw_cell(0, (60, 220, 240))] * 3)
    results = list(edge.grade(sheet_bgr, bundle=stub_model))
    assert [result.status for result in results] == ["unsure"] * 3
    assert "card has the colour of lesions" in results[0].message


@pytest.mark.parametrize("card", ["white", "blue"])
@pytest.mark.parametrize(
    "defect", [{"gain": 0.12}, {"gain": 0.0}, {"radius_px": 20}, {"blur_px": 12}], ids=str
)
@pytest.mark.parametrize("index", [0, 4])
def test_defective_leaf_does_not_renumber_other_leaves(stub_model, card, defect, index):
    cells = [draw_cell(pct, CARDS_BGR[card]) for pct in SEVERITIES_PCT]
    cells[index] = draw_cell(SEVERITIES_PCT[index], CARDS_BGR[card], **defect)
    results = list(edge.grade(arrange_cells(cells), bundle=stub_model))
    assert [result.leaf for result in results] == [1, 2, 3, 4, 5, 6]
    del results[index]
    expected_pct = [SEVERITIES_PCT[result.leaf - 1] for result in results]
    assert [result.severity_pct for result in results] == pytest.approx(expected_pct, abs=2)


def test_dark_leaf_of_a_pair_gets_an_unusable_row(stub_model):
    sheet_bgr = arrange_cells([draw_cell(50, gain=0.1), draw_cell(20)])
    dark, clear = edge.grade(sheet_bgr, bundle=stub_model)
    assert (dark.leaf, dark.status, dark.severity_pct) == (1, "unusable", None)
    assert (clear.leaf, clear.severity_pct) == (2, pytest.approx(20, abs=2))


def test_fifteen_narrow_leaves_on_grey_are_separate(stub_model):
    expected_pct = [5 * index for index in range(15)]
    cells = [draw_cell(pct, CARDS_BGR["grey"], 135, aspect=0.1)[:, 120:180] for pct in expected_pct]
    assert grade_severities(np.hstack(cells), stub_model) == pytest.approx(expected_pct, abs=3)


def test_labels_coins_rulers_and_ink_take_no_number(stub_model):
    clutter = draw_blank_cell()
    cv2.rectangle(clutter, (20, 20), (130, 110), (90, 230, 240), cv2.FILLED)
    cv2.circle(clutter, (220, 70), 45, (50, 110, 180), cv2.FILLED)
    cv2.rectangle(clutter, (20, 140), (280, 175), (120, 180, 215), cv2.FILLED)
    cv2.putText(clutter, "B 87", (20, 270), cv2.FONT_HERSHEY_SIMPLEX, 2.5, (20, 20, 20), 8)
    sheet_bgr = arrange_cells([clutter, draw_cell(10), draw_cell(40)])
    assert grade_severities(sheet_bgr, stub_model) == pytest.approx([10, 40], abs=2)


def test_leaf_discs_in_a_dish_on_a_table_are_separate(stub_model):
    image_bgr = np.random.default_rng(0).integers(20, 90, (1200, 1200, 3), dtype=np.uint8)
    cv2.circle(image_bgr, (600, 600), 560, (235, 235, 235), cv2.FILLED)
    discs = [draw_cell(pct, lobe_depth=0) for pct in (0, 100, 30, 60)]
    image_bgr[300:900, 300:900] = arrange_cells(discs, 2)
    assert grade_severities(image_bgr, stub_model) == pytest.approx([0, 100, 30, 60], abs=2)


def test_lesions_of_a_leaf_that_fills_the_image_are_not_leaves():
    image_bgr = np.full((400, 400, 3), GREEN, np.uint8)
    for centre in ((100, 100), (280, 250)):
        cv2.circle(image_bgr, centre, 50, YELLOW, cv2.FILLED)
    assert find_sheet(image_bgr) is None


def test_separate_leaves_on_a_patterned_background_are_unsure(stub_model):
    image_bgr = arrange_cells([draw_cell(20), draw_cell(0)])
    stripes = np.arange(image_bgr.shape[1]) // 6 + np.arange(len(image_bgr))[:, None] // 6
    image_bgr[(image_bgr == 235).all(axis=-1) & (stripes % 2 == 0)] = 90
    [result] = edge.grade(image_bgr, bundle=stub_model)
    assert result.status == "unsure"
    assert "2 separate leaves" in result.message


@given(
    st.lists(st.integers(15, 90), min_size=12, max_size=12),
    st.floats(-0.05, 0.05),
    st.permutations(range(12)),
)
def test_reading_order_survives_tilt_and_mixed_sizes(sizes, slope, shuffled):
    def get_bounds(index):
        x = 100 * (index % 4)
        y = 100 * (index // 4) + slope * x
        size = sizes[index] if index % 4 != 1 else 90
        return round(x - size / 2), round(y - size / 2), size, size

    order = compute_reading_order([get_bounds(index) for index in shuffled])
    assert [shuffled[position] for position in order] == list(range(12))


def test_small_leaf_of_a_large_jpeg_is_graded_at_full_resolution(stub_model, tmp_path):
    scan_bgr = np.full((3000, 3000, 3), 235, np.uint8)
    scan_bgr[1000:1300, 400:700] = draw_cell(20, radius_px=75)
    scan_bgr[700:1600, 1200:2100] = cv2.resize(draw_cell(40), None, fx=3, fy=3)
    cv2.imwrite(str(tmp_path / "scan.jpg"), scan_bgr)
    reduced_bgr = read_image(tmp_path / "scan.jpg", MIN_DECODE_SIDE_PX)
    assert grade_severities(reduced_bgr, stub_model)[0] is None
    assert grade_severities(tmp_path / "scan.jpg", stub_model) == pytest.approx([20, 40], abs=2)
