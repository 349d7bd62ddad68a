import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect
from support.pages import VIEWPORTS, expect_current_image, open_page, press_keys, wait_until_idle
from support.synthetic_leaves import PAPER, YELLOW, draw_striped_leaf

import edge
from edge.datasets.label_files import find_label_path, list_labelled_images, read_mask_label
from edge.web.mask_labelling import MaskLabellingServer

MARKER_BGR = (255, 0, 0)
RELEASED_MARKS = Path(__file__).parents[1] / "fixtures/0.2.0/marked_leaves"


@pytest.fixture
def directory(tmp_path):
    """Leaves over pixels 100 to 300 of 400, with 10%, 20% and 30% of mildew at the top."""
    for index, name in enumerate(("<b>1", "=2 #&", "c3")):
        cv2.imwrite(str(tmp_path / f"{name}.png"), draw_striped_leaf(0.1 * (index + 1), seed=index))
    return tmp_path


@pytest.fixture
def server(directory, stub_model):
    with MaskLabellingServer(directory, stub_model, 0) as running_server:
        yield running_server


@pytest.fixture
def editor(page, server):
    open_page(page, server.url)
    return page


def to_screen(page, x, y):
    """Return where pixel (x, y) of a square image of 400 pixels is shown, without zoom."""
    box = page.locator("#canvas").bounding_box()
    scale = min(box["width"], box["height"]) / 400
    centre_x = box["x"] + box["width"] / 2
    centre_y = box["y"] + box["height"] / 2
    return centre_x + (x - 200) * scale, centre_y + (y - 200) * scale


def click_pixel(page, x, y, **options):
    page.mouse.click(*to_screen(page, x, y), **options)
    wait_until_idle(page)


def read_mask(image_path, channel="lesion"):
    return read_mask_label(image_path, find_label_path(image_path)).get_mask(channel)


def find_marker_on_screen(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    screenshot = cv2.imdecode(np.frombuffer(page.screenshot(), np.uint8), cv2.IMREAD_COLOR)
    ys, xs = np.nonzero((screenshot[..., 0] > 140) & (screenshot[..., 1:].max(axis=-1) < 25))
    return xs.mean() + 0.5, ys.mean() + 0.5


def test_accepting_every_image_keeps_the_models_results(editor, directory, stub_model):
    expected = list(edge.grade(directory, bundle=stub_model))
    expect(editor.locator("#progress")).to_have_text("3 left: 0 labelled")
    expect(editor.locator("#figures")).to_have_text(f"Severity {expected[0].severity_pct}%")
    press_keys(editor, "Enter", "Enter", "Enter")
    expect(editor.locator("#progress")).to_have_text("All done: 3 labelled")
    assert len(list_labelled_images(directory)) == 3
    assert list(edge.grade(directory, bundle=stub_model)) == expected


@pytest.mark.parametrize(
    ("viewport", "size"),
    [
        ("laptop", (300, 1500)),
        ("laptop", (900, 300)),
        ("tablet", (300, 2600)),
        ("phone", (600, 450)),
    ],
)
def test_brush_paints_the_pixel_under_the_pointer(page, tmp_path, stub_model, viewport, size):
    image_bgr = cv2.resize(draw_striped_leaf(0.0), size[::-1])
    marker = np.array([0.7 * size[1], 0.3 * size[0]]).astype(int)
    cv2.circle(image_bgr, marker.tolist(), 10, MARKER_BGR, cv2.FILLED)
    cv2.imwrite(str(tmp_path / "a.png"), image_bgr)
    page.set_viewport_size(VIEWPORTS[viewport])
    with MaskLabellingServer(tmp_path, stub_model, 0, "leaf") as server:
        open_page(page, server.url)
        press_keys(page, "5", "h")
        for wheel_delta in (0, -200):
            page.mouse.move(*find_marker_on_screen(page))
            page.mouse.wheel(0, wheel_delta)
            page.mouse.move(0, 0)
            page.mouse.click(*find_marker_on_screen(page))
            wait_until_idle(page)
            ignored = read_mask(tmp_path / "a.png", "ignore")
            ys, xs = np.nonzero(ignored)
            centre = np.array([xs.mean(), ys.mean()]) * size[1] / ignored.shape[1]
            assert centre == pytest.approx(marker, abs=3)
            press_keys(page, "u")


def test_polygon_marks_three_percent_of_a_leaf(editor, directory, stub_model):
    press_keys(editor, "Delete", "p")
    for x, y in ((150, 200), (190, 200), (190, 230), (150, 230)):
        click_pixel(editor, x, y)
    press_keys(editor, "Enter")
    expect_current_image(editor, "<b>1.png")
    [grade] = edge.grade(directory / "<b>1.png", bundle=stub_model)
    assert (grade.grade, grade.lesion_count, grade.corrected) == (1, 1, True)
    assert grade.severity_pct == pytest.approx(3.0, abs=0.2)
    expect(editor.locator("#figures")).to_have_text(f"Severity {grade.severity_pct}% (edited)")


@pytest.mark.parametrize(("key", "expected_spot_count"), [("g", 1), ("c", 2)])
def test_colour_tools_select_spots(page, tmp_path, stub_model, key, expected_spot_count):
    image_bgr = draw_striped_leaf(0.0)
    image_bgr[120:150, 120:150] = image_bgr[240:270, 240:270] = YELLOW
    cv2.imwrite(str(tmp_path / "a.png"), image_bgr)
    with MaskLabellingServer(tmp_path, stub_model, 0) as server:
        open_page(page, server.url)
        press_keys(page, "Delete", key)
        click_pixel(page, 135, 135)
    lesion = read_mask(tmp_path / "a.png")
    assert lesion[120:150, 120:150].mean() > 0.98
    assert lesion.sum() == pytest.approx(900 * expected_spot_count, rel=0.02)


def test_dragging_widens_and_narrows_a_grown_region(page, tmp_path, stub_model):
    image_bgr = draw_striped_leaf(0.0)
    image_bgr[120:180, 120:180] = (40, 155, 140)
    image_bgr[135:165, 135:165] = YELLOW
    cv2.imwrite(str(tmp_path / "a.png"), image_bgr)
    with MaskLabellingServer(tmp_path, stub_model, 0) as server:
        open_page(page, server.url)
        x, y = to_screen(page, 150, 150)
        for drag_px, expected_area_px in ((0, 900), (80, 3600)):
            press_keys(page, "Delete", "g")
            page.mouse.move(x, y)
            page.mouse.down()
            page.mouse.move(x + 300, y)
            page.mouse.move(x + drag_px, y)
            page.mouse.up()
            wait_until_idle(page)
            assert read_mask(tmp_path / "a.png").sum() == pytest.approx(expected_area_px, rel=0.02)


def test_erasing_the_outline_changes_the_severity(editor, directory, stub_model):
    press_keys(editor, "3", "e", "p")
    for x, y in ((50, 200), (350, 200), (350, 350), (50, 350), (50, 200)):
        click_pixel(editor, x, y)
    [grade] = edge.grade(directory / "<b>1.png", bundle=stub_model)
    assert grade.severity_pct == pytest.approx(20.0, abs=1.0)


def test_keyboard_alone_paints_a_stroke(editor, directory):
    press_keys(editor, "2", "Shift+ArrowDown")
    editor.keyboard.down("Space")
    press_keys(editor, *["ArrowRight"] * 5)
    editor.keyboard.up("Space")
    wait_until_idle(editor)
    other_symptom = read_mask(directory / "<b>1.png", "other_symptom")
    assert other_symptom[204, 200:220].all()
    assert not other_symptom[:, :190].any()


def test_pinch_zooms_without_painting(editor, directory):
    session = editor.context.new_cdp_session(editor)
    x, y = to_screen(editor, 200, 200)
    for event_type, offset in (("touchStart", 20), ("touchMove", 40), ("touchMove", 80)):
        points = [{"x": x - offset, "y": y}, {"x": x + offset, "y": y}]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_until_idle(editor)
    assert find_label_path(directory / "<b>1.png") is None
    press_keys(editor, "5")
    click_pixel(editor, 280, 200)
    _, xs = np.nonzero(read_mask(directory / "<b>1.png", "ignore"))
    assert xs.mean() == pytest.approx(220, abs=3)


def test_undo_and_redo_survive_a_reload(editor, directory):
    click_pixel(editor, 200, 200)
    edited_figures = editor.inner_text("#figures")
    press_keys(editor, "Enter")
    editor.reload()
    wait_until_idle(editor)
    press_keys(editor, "Control+z", "Control+z")
    expect_current_image(editor, "<b>1.png")
    assert find_label_path(directory / "<b>1.png") is None
    press_keys(editor, "r")
    expect(editor.locator("#figures")).to_have_text(edited_figures)


def test_new_tab_opens_the_first_unfinished_image(editor, server):
    press_keys(editor, "x")
    click_pixel(editor, 200, 250)
    second_tab = editor.context.new_page()
    open_page(second_tab, server.url)
    expect_current_image(second_tab, "=2 #&.png")
    expect(second_tab.locator("#progress")).to_have_text("2 left: 0 labelled, 1 set aside")


def test_second_tab_cannot_overwrite_the_first(editor, server, directory):
    second_tab = editor.context.new_page()
    open_page(second_tab, server.url)
    click_pixel(editor, 150, 250)
    click_pixel(second_tab, 250, 250)
    expect(second_tab.locator("#error")).to_contain_text("changed in another tab")
    assert read_mask(directory / "<b>1.png")[250, [150, 250]].tolist() == [True, False]
    click_pixel(second_tab, 250, 250)
    assert read_mask(directory / "<b>1.png")[250, [150, 250]].all()


@pytest.mark.parametrize("button", ["#undo", "#skip"])
def test_enter_on_a_focused_button_accepts_nothing(editor, directory, button):
    editor.focus(button)
    press_keys(editor, "Enter")
    assert not (directory / "edge-labels").exists()


def test_double_click_accepts_one_image(editor, directory):
    editor.wait_for_timeout(350)
    editor.dblclick("#accept", delay=200)
    wait_until_idle(editor)
    assert len(list_labelled_images(directory)) == 1


def test_images_without_a_leaf_or_unreadable_can_be_finished(page, tmp_path, stub_model):
    image_bgr = np.full((400, 400, 3), PAPER, np.uint8)
    cv2.imwrite(str(tmp_path / "empty.png"), cv2.circle(image_bgr, (200, 200), 50, MARKER_BGR, -1))
    (tmp_path / "damaged.jpg").write_text("no image")
    with MaskLabellingServer(tmp_path, stub_model, 0, "leaf") as server:
        open_page(page, server.url)
        expect(page.locator("#figures")).to_have_text("No leaf")
        assert find_marker_on_screen(page) == pytest.approx(to_screen(page, 200, 200), abs=3)
        press_keys(page, "Enter", "ArrowLeft")
        expect(page.locator("#progress")).to_have_text("All done: 1 labelled, 1 unreadable")
        expect(page.locator("#error")).to_contain_text("damaged.jpg")


def test_canopy_label_can_leave_a_channel_unlabelled(editor, directory):
    editor.select_option("#kind", "canopy")
    expect(editor.locator("#figures")).to_contain_text("cover")
    editor.get_by_label("Other symptom is labelled").uncheck()
    press_keys(editor, "4")
    click_pixel(editor, 50, 50)
    press_keys(editor, "Enter")
    expect(editor.locator("#kind")).to_have_value("canopy")
    [image] = list_labelled_images(directory)
    assert set(image.labelled_channels) == {"foliage", "lesion"}
    assert image.read_masks().masks["foliage"][50, 50]


def test_edit_is_saved_when_a_stopped_server_returns(page, directory, stub_model):
    with MaskLabellingServer(directory, stub_model, 0) as server:
        open_page(page, server.url)
    port = int(re.search(r":(\d+)/", server.url)[1])
    page.mouse.click(*to_screen(page, 200, 250))
    expect(page.locator("#error")).to_contain_text(f"command again with --port {port}")
    with MaskLabellingServer(directory, stub_model, port):
        wait_until_idle(page)
        expect(page.locator("#error")).to_be_hidden()
    assert read_mask(directory / "<b>1.png")[250, 200]


def test_marks_of_release_0_2_0_keep_their_severity(page, tmp_path, stub_model):
    directory = shutil.copytree(RELEASED_MARKS, tmp_path / "leaves")
    with MaskLabellingServer(directory, stub_model, 0) as server:
        open_page(page, server.url)
        expect(page.locator("#figures")).to_have_text("Severity 26.5%")
        press_keys(page, "Enter", "Enter")
    leaf, first_on_sheet, second_on_sheet = edge.grade(directory, bundle=stub_model)
    assert leaf.severity_pct == 26.5
    assert second_on_sheet.severity_pct == 42.0
    assert not first_on_sheet.corrected
    assert len(list_labelled_images(directory)) == 2
    backup = (directory / "edge-labels/leaf.jpg.json.backup").read_bytes()
    assert backup == (RELEASED_MARKS / "edge-labels/leaf.jpg.json").read_bytes()


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_image_and_actions_fit_the_window(editor, viewport):
    editor.set_viewport_size(VIEWPORTS[viewport])
    for selector in ("#canvas", "#accept", "#undo", "#progress", "[data-tool=brush]"):
        expect(editor.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert editor.evaluate("document.documentElement.scrollWidth <= innerWidth")
