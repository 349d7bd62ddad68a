import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from support.pages import VIEWPORTS, open_page, press_keys, wait_until_idle
from support.video_logs import write_video_log

from edge.field.drive_timeline import DriveTimeline
from edge.field.frame_proposals import FrameSet
from edge.field.recorded import open_log
from edge.web.mask_labelling import MaskLabellingServer
from edge.web.review import ReviewServer


@pytest.fixture(scope="module")
def log_path(tmp_path_factory, row):
    return write_video_log(tmp_path_factory.mktemp("log"), row)


@contextmanager
def open_review(page, log_path, model, set_directory):
    with open_log(log_path) as log:
        timeline = DriveTimeline(log)
    with ReviewServer(timeline, model, None, FrameSet(set_directory, model), 2, 0) as server:
        open_page(page, server.url)
        yield page


@pytest.fixture
def review(page, log_path, stub_model, tmp_path):
    with open_review(page, log_path, stub_model, tmp_path / "set"):
        yield page


def test_keys_jump_to_disease_alerts_and_flags(review):
    press_keys(review, "d")
    expect(review.locator("#sections tr").first).to_have_text(re.compile("top.*disease.*clean"))
    expect(review.locator("#position")).to_have_text(re.compile(r"46\.5000\d\d, 6\.600000"))
    press_keys(review, "l")
    expect(review.locator("#notice")).to_contain_text("<b>slow down")
    press_keys(review, "f", "ArrowLeft")
    review.reload()
    expect(review.locator("#moment")).to_contain_text("00:09.8 of")


def test_one_key_adds_a_frame_that_opens_as_a_canopy(review, stub_model, tmp_path):
    press_keys(review, "a", "ArrowRight", "a", "a")
    expect(review.locator("#progress")).to_contain_text("1 added")
    with MaskLabellingServer(tmp_path / "set", stub_model, 0, "leaf") as server:
        open_page(review, server.url)
        expect(review.locator("#images option")).to_have_text([re.compile("left_00000000.jpg")])
        expect(review.locator("#kind")).to_have_value("canopy")


def test_proposals_can_be_viewed_and_added_together(review, tmp_path):
    expect(review.locator("[data-kind=proposal]")).to_contain_text("(2)")
    review.click("[data-kind=proposal]")
    expect(review.locator("#notice")).to_contain_text("Proposed: ")
    review.click("#add-proposals")
    wait_until_idle(review)
    assert len(list((tmp_path / "set").glob("*.jpg"))) == 2


def test_click_on_the_timeline_shows_that_moment_at_every_size(review):
    for fraction, viewport in zip((0.25, 0.5, 0.75), VIEWPORTS.values(), strict=True):
        review.set_viewport_size(viewport)
        for selector in ("#image", "#timeline", "#add"):
            expect(review.locator(selector)).to_be_in_viewport(ratio=0.99)
        box = review.locator("#timeline").bounding_box()
        review.mouse.click(box["x"] + fraction * box["width"], box["y"] + 30)
        wait_until_idle(review)
        assert float(review.input_value("#scrubber")) == pytest.approx(12 * fraction, abs=0.15)


def test_moment_without_an_image_shows_no_other_image(page, stub_model, tmp_path, row):
    log_path = write_video_log(tmp_path, row, has_video=False)
    with open_review(page, log_path, stub_model, tmp_path / "set"):
        expect(page.locator("#image")).to_be_visible()
        press_keys(page, "d", "a")
        expect(page.locator("#no-image")).to_be_visible()
        expect(page.locator("#sections")).to_contain_text("disease")
    assert not (tmp_path / "set").exists()
