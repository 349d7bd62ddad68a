import re
from contextlib import contextmanager

import cv2
import pytest
from playwright.sync_api import expect
from support.pages import VIEWPORTS, expect_current_image, open_page, press_keys, wait_until_idle
from support.processes import EDGE, start_process, wait_until
from support.synthetic_leaves import draw_striped_leaf

from edge.web.class_labelling import ClassLabellingServer

TABLE = (
    "\ufeffTrial 7;;;\r\n\r\n"
    'File Name;;"Class";Notes\r\n'
    'a.png;x;{};"two\r\nlines; 1,5"\r\n'
    "b.png;y;{}; spaced \r\n"
    "c.png;z;Healthy;"
)


@pytest.fixture
def table_path(tmp_path):
    for index, name in enumerate("abc"):
        cv2.imwrite(str(tmp_path / f"{name}.png"), draw_striped_leaf(0.1 * index))
    (tmp_path / "labels.csv").write_bytes(TABLE.format("", "").encode())
    return tmp_path / "labels.csv"


@pytest.fixture
def server(page, table_path):
    with ClassLabellingServer(table_path, ["healthy", "<i>blight"], 0) as running_server:
        open_page(page, running_server.url)
        yield running_server


@contextmanager
def run_label_command(page, *arguments):
    with start_process([*EDGE, "label", *arguments, "--no-browser"]) as process:
        wait_until(lambda: process.has_output("http://"), 60)
        open_page(page, re.search(r"http://\S+", "".join(process.lines))[0])
        yield process


def test_labelling_changes_only_the_label_cells(page, server, table_path):
    table_path.chmod(0o640)
    press_keys(page, "2", "1")
    expect(page.locator("#progress")).to_have_text("All done: 3 labelled")
    assert table_path.read_bytes() == TABLE.format("<i>blight", "Healthy").encode()
    assert table_path.stat().st_mode & 0o777 == 0o640


def test_spellings_of_one_name_are_one_class(page, server, table_path):
    page.fill("#new-class-name", "HEALTHY")
    press_keys(page, "Enter")
    expect(page.locator("#classes button")).to_have_text(["1Healthy", "2<i>blight"])
    assert table_path.read_bytes() == TABLE.format("Healthy", "").encode()


def test_undo_after_a_reload_restores_the_file(page, server, table_path):
    press_keys(page, "2")
    page.reload()
    wait_until_idle(page)
    press_keys(page, "u")
    expect_current_image(page, "a.png")
    assert table_path.read_bytes() == TABLE.format("", "").encode()


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_double_click_labels_one_image(page, server, table_path, viewport):
    page.set_viewport_size(VIEWPORTS[viewport])
    page.wait_for_timeout(350)
    page.locator("#classes button").first.dblclick(delay=200)
    wait_until_idle(page)
    expect(page.locator("#image")).to_be_in_viewport(ratio=0.99)
    assert table_path.read_bytes() == TABLE.format("Healthy", "").encode()


def test_second_tab_cannot_overwrite_the_first(page, server, table_path):
    second_tab = page.context.new_page()
    open_page(second_tab, server.url)
    press_keys(page, "1")
    press_keys(second_tab, "2")
    expect(second_tab.locator("#error")).to_contain_text("'Healthy' in another tab")
    assert table_path.read_bytes() == TABLE.format("Healthy", "").encode()


def test_only_selected_rows_are_shown(page, table_path):
    table_path.write_text("file,label,selected\na.png,,0\nb.png,,1\n")
    with run_label_command(page, table_path):
        expect(page.locator("#images option")).to_have_text(["○ 1 of 1: b.png"])
        expect(page.locator("#classes")).to_contain_text("late_blight")


def test_table_of_another_crop_gets_no_tomato_classes(page, table_path):
    table_path.write_text("file,label\na.png,downy\nb.png,healthy\nc.png,\n")
    with run_label_command(page, table_path):
        expect(page.locator("#classes button")).to_have_text(["1downy", "2healthy"])


def test_images_missing_from_the_table_are_reported(page, table_path):
    table_path.write_text("file,label\na.png,\nb,\n")
    with run_label_command(page, table_path.parent, "--classes", "x,y") as process:
        assert process.has_output("no row for 1 images, such as 'c.png'")


def test_directory_with_a_table_opens_the_mask_editor(page, table_path):
    with run_label_command(page, table_path.parent):
        expect(page).to_have_title("edge: label masks")
