import logging
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from playwright.sync_api import expect, sync_playwright
from support.processes import Mosquitto, require_program
from support.synthetic_leaves import segment_by_colour

import edge
from edge.cli import TRAIN_EXTRA
from edge.inference.backend import BlockingBackend
from edge.synthetic.rows import RowLayout, SyntheticRow

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
expect.set_options(timeout=20_000)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads would spin against the other process
os.environ["PATH"] += f"{os.pathsep}{Path(sys.prefix, 'tools', 'bin')}{os.pathsep}/usr/sbin"


TESTS_DIRECTORY = Path(__file__).parent
# Tests in this directory get the marker `real_clock`, and share one xdist worker. All other tests
# are CPU-bound: they are distributed by file, and run at the lowest priority.
REAL_CLOCK_DIRECTORY = TESTS_DIRECTORY / "integration"
# These start first, so that no worker is left with a long file at the end.
SLOW_DIRECTORIES = ("install", "training", "export", "accuracy")
collect_ignore = ["fixtures", "support"]
WORKSTATION_DIRECTORIES = {"training", "export"}
MISSING_TRAIN_EXTRA = re.compile(
    rf"No module named '({'|'.join(sorted(TRAIN_EXTRA))})'|needs the \\?'train\\?' extra"
)


def pytest_addoption(parser):
    parser.addoption("--device", action="store_true", help="skip tests that need the train extra")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("device") and collection_path.name in WORKSTATION_DIRECTORIES:
        return True
    return None


def skip_if_train_extra_is_missing(report, node):
    """With --device, change a failure `report` to a skip if the train extra's absence caused it."""
    if report.failed and node.config.getoption("device"):
        error_lines = re.findall(r"(?m)^E .*", report.longreprtext)
        if any(map(MISSING_TRAIN_EXTRA.search, error_lines)):
            report.outcome = "skipped"
            report.longrepr = (str(node.path), 0, "needs the train extra")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_train_extra_is_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_train_extra_is_missing((yield), item)


def is_real_clock_test(item):
    return item.get_closest_marker("real_clock") is not None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(REAL_CLOCK_DIRECTORY):
            item.add_marker(pytest.mark.real_clock)
        group = "real_clock" if is_real_clock_test(item) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    # Real-clock tests come first, since a worker cannot raise its priority again.
    items.sort(
        key=lambda item: (
            not is_real_clock_test(item),
            item.path.parent.name not in SLOW_DIRECTORIES,
        )
    )


def pytest_collection_finish():
    # pytest attaches its handlers to each logger that does not propagate. With any handler on this
    # one, torch serializes a stack trace for every traced operation, which slows each export.
    trace_logger = logging.getLogger("torch.__trace")
    trace_logger.handlers.clear()
    trace_logger.propagate = True


def pytest_runtest_setup(item):
    if hasattr(item.config, "workerinput") and not is_real_clock_test(item):
        os.nice(19)


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(os.environ.get("EDGE_DATA", TESTS_DIRECTORY.parents[1] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public datasets are absent; set EDGE_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def row():
    """Clean vines to 1.5 m, a gap to 3 m, then mildew."""
    return SyntheticRow(RowLayout(4.5, gaps=((1.5, 3.0),), mildew=((3.0, 4.5),)))


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


@pytest.fixture(scope="session")
def long_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "long.avi"
    SyntheticRow(RowLayout(8.0)).write_video(path, speed_m_s=0.15, fps=5)
    return path


@pytest.fixture(scope="session")
def stub_model():
    """A grape model with fixed settings, whose output can be computed by hand."""
    model = edge.load("grape-nano")
    manifest = model.manifest.copy_with(
        inputs=model.manifest.inputs.model_copy(update={"poses": 4}),
        thresholds={"lesion_full": 0.45, "other_ratio": 0.15},
    )
    return replace(model, manifest=manifest, network=lambda _: BlockingBackend(segment_by_colour))


@pytest.fixture(scope="module")  # Playwright keeps an event loop running while it lives
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=require_program("chromium"))
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """At a tablet's size. An error in a page's script fails the test."""
    with browser.new_context(viewport={"width": 1180, "height": 820}) as context:
        page = context.new_page()
        errors = []
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors
