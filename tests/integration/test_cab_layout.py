"""What must be in view on a tablet, in Chromium and in Firefox."""

import pytest
from support.cab_harness import create_cab_config, serve_cab
from support.firefox import open_firefox
from support.processes import wait_until

TABLET_SIZES = [(1024, 600), (1280, 664), (1280, 800), (800, 1200)]
REASONS = ("disease", "camera_fault", "clean", "unsure", "no_canopy")
FAULTS = {
    ("camera_fault", "left"): "camera left: the picture is too dark",
    ("speed_lost", ""): "no speed reading; assuming 5.4 km/h",
    ("untreated_disease", "left-1"): "left-1 sees leaf_miner, which the product does not treat",
}
ALWAYS_IN_VIEW = ".section b, .alert.active, #controls button:not([hidden]), #legend, #headline"
# Returns the text of each element that is clipped, covered, or outside the window.
FIND_OBSCURED = """(selector) => [...document.querySelectorAll(selector)].filter((element) => {
  const { left, right, top, bottom } = element.getBoundingClientRect();
  const points = [[left + 4, top + 4], [right - 4, bottom - 4]];
  const isOnTop = points.every((point) => element.contains(document.elementFromPoint(...point)));
  return !isOnTop || element.scrollWidth > element.clientWidth + 1;
}).map((element) => element.textContent)"""
COUNT_LOADED_VIEWS = """() => [...document.querySelectorAll(".frame img")].filter(
  (image) => image.naturalWidth).length"""
MEASURE_FRAMES = """() => [...document.querySelectorAll(".frame")].map(
  (frame) => ({ width: frame.offsetWidth, height: frame.offsetHeight }))"""
# Returns each word whose letters lie on two lines.
FIND_SPLIT_WORDS = """() => {
  const words = [];
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    for (const match of walker.currentNode.data.matchAll(/[A-Za-z]+/g)) {
      const range = document.createRange();
      range.setStart(walker.currentNode, match.index);
      range.setEnd(walker.currentNode, match.index + match[0].length);
      const tops = [...range.getClientRects()].filter((box) => box.width).map((box) => box.top);
      if (new Set(tops).size > 1) words.push(match[0]);
    }
  }
  return words;
}"""


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with open_firefox(tmp_path_factory.mktemp("profile")) as page:
        yield page


@pytest.fixture(params=["page", "firefox"], ids=["chromium", "firefox"])
def tablet(request):
    return request.getfixturevalue(request.param)


def find_obscured(page, selector):
    """Measure while the page is connected, since under load the `lost` overlay can appear."""
    script = f"(query) => document.getElementById('lost').hidden && [({FIND_OBSCURED})(query)]"
    [texts] = wait_until(lambda: page.evaluate(script, selector))
    return texts


def wait_for_layout(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.evaluate(
        "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
    )
    wait_until(lambda: page.evaluate("() => document.getElementById('lost').hidden"))


@pytest.mark.parametrize(
    ("camera_count", "sections_per_camera", "frame_size"),
    [(1, 2, (320, 512)), (2, 4, (320, 512)), (4, 2, (512, 320))],
    ids=["one", "two", "four-upright"],
)
def test_rates_alerts_and_buttons_fit_without_scrolling(
    tablet, tmp_path, camera_count, sections_per_camera, frame_size
):
    config = create_cab_config(tmp_path, camera_count, sections_per_camera)
    with serve_cab(config, frame_size) as cab:
        for index in range(60):
            cab.advance_time(REASONS[index // 12 :], duration_s=1)
        cab.advance_time(REASONS, FAULTS)
        tablet.goto(cab.page.url)
        wait_until(lambda: tablet.evaluate(COUNT_LOADED_VIEWS) == camera_count)
        for width, height in TABLET_SIZES:
            wait_for_layout(tablet, width, height)
            tablet.screenshot(path=tmp_path / f"{width}x{height}.png")
            assert find_obscured(tablet, ALWAYS_IN_VIEW) == []
            assert tablet.evaluate(FIND_SPLIT_WORDS) == []
            assert tablet.evaluate("() => document.documentElement.scrollHeight") <= height
            boxes = tablet.evaluate(MEASURE_FRAMES)
            assert min(box["height"] for box in boxes) >= 85
            ratios = [box["height"] / box["width"] for box in boxes]
            assert ratios == pytest.approx([frame_size[0] / frame_size[1]] * camera_count, rel=0.02)


def test_set_up_view_fits_eight_readable_pulse_buttons(tablet, tmp_path):
    with serve_cab(create_cab_config(tmp_path, 4, 2)) as cab:
        cab.advance_time(REASONS, may_pulse=True)
        tablet.goto(cab.page.url)
        wait_for_layout(tablet, 1024, 600)
        tablet.evaluate("() => document.getElementById('setup').click()")
        tablet.screenshot(path=tmp_path / "setup.png")
        assert find_obscured(tablet, ".section b, .section button") == []
        colours = tablet.evaluate(
            """() => [...document.querySelectorAll(".section button")].map((button) => {
              const { color, backgroundColor } = getComputedStyle(button);
              return `${color} on ${backgroundColor}`;
            })"""
        )
        assert colours == ["rgb(0, 0, 0) on rgb(255, 255, 255)"] * 8


def test_phone_needs_no_sideways_scrolling(tablet, tmp_path):
    with serve_cab(create_cab_config(tmp_path, 2, 2)) as cab:
        cab.advance_time(REASONS, FAULTS)
        tablet.goto(cab.page.url)
        wait_for_layout(tablet, 375, 740)
        tablet.screenshot(path=tmp_path / "phone.png")
        assert tablet.evaluate("() => document.documentElement.scrollWidth") <= 375
        assert find_obscured(tablet, ".section b, #modes button") == []
        assert tablet.evaluate(FIND_SPLIT_WORDS) == []
