import cv2
import pytest
from PIL import ExifTags, Image
from support.synthetic_sheets import arrange_cells, draw_blank_cell, draw_cell, draw_leaf_mask

import edge
from edge.errors import EdgeError

DPI = 127  # 50 pixels to the centimetre
LEAF_CM2 = draw_leaf_mask(110).sum() / 50**2


def draw_sheet(marker_sides_px=(100,), leaf_count=2):
    marker_cell = draw_blank_cell()
    for index, side_px in enumerate(marker_sides_px):
        marker_cell[20 + 140 * index :, 100:][:side_px, :side_px] = 20
    return arrange_cells([marker_cell, draw_cell(25), draw_cell(0)][: 1 + leaf_count])


@pytest.mark.parametrize("leaf_count", [1, 2])
@pytest.mark.parametrize("reference", [{"dpi": DPI}, {"dpi": "file"}, {"marker_cm2": 4}], ids=str)
def test_areas_match_the_drawn_leaf(stub_model, tmp_path, reference, leaf_count):
    path = tmp_path / "scan.jpg"
    Image.fromarray(draw_sheet(leaf_count=leaf_count)[..., ::-1]).save(path, dpi=(DPI, DPI))
    first, *_ = edge.grade(path, bundle=stub_model, **reference)
    assert first.leaf_area_cm2 == pytest.approx(LEAF_CM2, rel=0.02)
    assert first.lesion_area_cm2 == pytest.approx(LEAF_CM2 / 4, rel=0.08)


def test_area_is_independent_of_the_decoded_size(stub_model, tmp_path):
    cv2.imwrite(str(tmp_path / "scan.jpg"), cv2.resize(draw_sheet(), None, fx=5.5, fy=5.5))
    first, _ = edge.grade(tmp_path / "scan.jpg", bundle=stub_model, dpi=5.5 * DPI)
    assert first.leaf_area_cm2 == pytest.approx(LEAF_CM2, rel=0.02)


@pytest.mark.parametrize(("dpi", "is_from_camera"), [(72, False), (300, True)])
def test_resolution_of_a_camera_or_screen_gives_no_area(stub_model, tmp_path, dpi, is_from_camera):
    exif = Image.Exif()
    if is_from_camera:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLength] = 50.0
    Image.fromarray(draw_sheet()[..., ::-1]).save(tmp_path / "a.jpg", dpi=(dpi, dpi), exif=exif)
    first, _ = edge.grade(tmp_path / "a.jpg", bundle=stub_model, dpi="file")
    assert first.leaf_area_cm2 is None
    assert "no scanner's resolution" in first.message


@pytest.mark.parametrize(("sides_px", "cause"), [((), "no solid"), ((100, 60), "different sizes")])
def test_missing_or_ambiguous_marker_gives_no_area(stub_model, sides_px, cause):
    first, _ = edge.grade(draw_sheet(sides_px), bundle=stub_model, marker_cm2=4)
    assert first.leaf_area_cm2 is None
    assert cause in first.message


@pytest.mark.parametrize("reference", [{"dpi": 0}, {"dpi": "high"}, {"dpi": 1, "marker_cm2": 1}])
def test_invalid_reference_is_refused(stub_model, reference):
    with pytest.raises(EdgeError, match="dpi"):
        edge.grade(draw_sheet(), bundle=stub_model, **reference)
