import base64
import re
import subprocess

import cv2
import numpy as np
import pytest
from support.firefox import open_firefox
from support.mapped_season import NAME, write_season
from support.processes import require_program
from support.synthetic_logs import PLANE

from edge.field.maps.writing import write_maps


@pytest.fixture(scope="module")
def report_uri(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    write_season(directory)
    return write_maps([directory], directory / "out")[1][0].as_uri()


def test_report_is_self_contained_and_keeps_names_as_text(report_uri, page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(report_uri)
    assert f"Block {NAME}" in page.inner_text("body")
    assert (
        page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True] * 7
    )
    assert [url for url in urls if not url.startswith(("file:", "data:"))] == []


def test_report_gives_the_change_and_the_unseen_stretch(report_uri, page):
    page.goto(report_uri)
    match = re.search(r"went from ([\d.]+)% to ([\d.]+)%", page.inner_text("body"))
    assert float(match[2]) > 1.5 * float(match[1]) > 0
    assert re.search(r"A2\ttop\t1\d\t[46]\t46\.5", page.inner_text(".unseen"))


def test_dates_share_one_colour_scale(report_uri, page):
    page.goto(report_uri)
    images = page.get_by_alt_text("Severity, ").all()
    assert [image.get_attribute("alt").split("; ")[1] for image in images] == ["scale 0 to 20"] * 2


def test_finding_and_photo_give_row_and_coordinates(report_uri, page):
    page.goto(report_uri)
    assert re.search(r"A1\tleft\t1[135]\t6\t20\.0", page.locator(".findings").first.inner_text())
    caption = page.locator("figcaption").first
    assert "leaf spot, 2026-06-01. Row A1 at 12 m" in caption.inner_text()
    lat, lon = map(float, caption.locator("a").inner_text().split(","))
    assert PLANE.to_metres(lat, lon) == pytest.approx((-1.25, 12.5), abs=0.2)


def test_photo_has_its_overlay(report_uri, page):
    page.goto(report_uri)
    jpeg = base64.b64decode(page.get_by_alt_text("Photo 1").get_attribute("src").split(",")[1])
    blue, green, red = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)[100, 160]
    assert min(blue, red) > 2 * int(green)


def test_no_column_is_hidden_on_a_phone(report_uri, page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(report_uri)
    overflowing = page.evaluate(
        """[document.documentElement, ...document.querySelectorAll(".long, td, th, dd")]
          .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.textContent)"""
    )
    assert overflowing == []


@pytest.fixture(params=["chromium", "firefox"])
def printing_page(request, tmp_path_factory):
    if request.param == "chromium":
        yield request.getfixturevalue("page")
    else:
        with open_firefox(tmp_path_factory.mktemp("profile")) as page:
            yield page


def test_printed_pages_keep_titles_and_headers_with_content(report_uri, printing_page, tmp_path):
    printing_page.goto(report_uri)
    printing_page.pdf(path=tmp_path / "report.pdf", prefer_css_page_size=True)

    def run_poppler(program, *arguments):
        command = [require_program(program), *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    pages = run_poppler("pdftotext", "-layout", "report.pdf", "-").split("\f")[:-1]
    image_lines = run_poppler("pdfimages", "-list", "report.pdf").splitlines()[2:]
    images = [line.split() for line in image_lines]
    map_pages = [int(row[0]) for row in images if row[2] == "image" and int(row[3]) > 900]
    title_pages = [
        number
        for number, text in enumerate(pages, 1)
        for _ in re.findall(r"Severity, 2026|Rate as|Change from", text)
    ]
    assert title_pages == map_pages
    assert len(title_pages) == 5
    assert re.search(r"Saved, %\n.* \d+\.\d\n", pages[0])
    last_lines = [text.strip().splitlines()[-1] for text in pages]
    assert not re.search(
        r"Camera|Section|Machine|Grey was|Findings|Rows|Runs|Photos", " ".join(last_lines)
    )
