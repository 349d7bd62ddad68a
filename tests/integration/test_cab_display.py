"""The cab page's display in each state."""

import re
import time
from typing import get_args

import numpy as np
import pytest
from playwright.sync_api import expect
from support.cab_harness import create_cab_config, serve_cab
from support.field_drives import create_ring, to_lon_lat
from support.processes import wait_until

from edge.control.commands import AlertKind
from edge.control.events import SpeedReading
from edge.daemon.cab_alerts import ADVICE_BY_KIND
from edge.web.cab import STATE_TIMEOUT_S
from edge.web.tank import TankLevelTracker

CAMERA_FAULT = {("camera_fault", "left"): "camera left: the picture is too dark"}


@pytest.fixture
def cab(page, tmp_path):
    with serve_cab(create_cab_config(tmp_path)) as harness:
        page.goto(harness.page.url)
        expect(page.locator("#headline")).to_have_text("SPRAYING")
        yield harness


def test_master_switch_off_shows_that_nothing_is_sprayed(page, cab):
    cab.advance_time(master=False)
    expect(page.locator("#headline")).to_have_text("NOT SPRAYING: the master switch is off")
    expect(page.locator("#state")).to_have_class("caution")
    expect(page.locator(".section b")).to_have_text(["0 L/ha"] * 2)


def test_absent_receiver_shows_rates_as_unconfirmed(page, cab):
    cab.advance_time(master=None, duration_s=2)
    expect(page.locator("#headline")).to_contain_text("NO RECEIVER")
    expect(page.locator("#state")).to_have_class("caution")
    expect(page.locator(".section.unconfirmed")).to_have_count(2)


@pytest.mark.parametrize("master", [False, None], ids=["master-off", "no-receiver"])
def test_saving_rises_only_while_spraying_is_confirmed(tmp_path, master):
    with serve_cab(create_cab_config(tmp_path)) as cab:
        cab.advance_time(duration_s=59.9)
        expected_l = pytest.approx((300 - 200) * 90 * 0.625 / 10_000, abs=0.002)
        assert cab.state["saved_l"] == expected_l
        cab.advance_time(master=master, duration_s=60)
        assert cab.state["saved_l"] == expected_l


def test_fault_leaves_the_mode_in_view(page, cab):
    cab.advance_time(faults=CAMERA_FAULT, mode="uniform")
    expect(page.locator("#state")).to_have_class("fault")
    expect(page.locator("#mode")).to_have_text("UNIFORM")


def test_alert_shows_time_advice_and_active_state(page, cab):
    cab.advance_time(faults=CAMERA_FAULT)
    alert = page.locator("#alerts .alert")
    expect(alert).to_have_text(re.compile(r"\d+:\d\d.* NOW camera left: .*dark\. Wipe the lens"))
    cab.advance_time()
    expect(alert).to_have_text(re.compile(r"\d+:\d\d.* over camera left: .*dark\. $"))


def test_every_alert_kind_has_advice():
    assert set(get_args(AlertKind)) <= set(ADVICE_BY_KIND)


def test_treated_disease_gets_an_entry_whose_photo_enlarges(page, cab):
    cab.advance_time(["disease"])
    expect(page.locator("#alerts")).to_contain_text("left sees downy mildew")
    expect(page.locator("#state")).not_to_have_class("fault")
    page.get_by_alt_text("Enlarge the photo").click()
    wait_until(lambda: page.evaluate("document.getElementById('large-photo').naturalWidth"))
    assert page.locator("#large-photo").bounding_box()["height"] > 400


def test_tank_level_falls_with_use_and_survives_a_restart(page, cab):
    expect(page.locator("#tank")).to_have_text("Enter tank level")
    page.click("#tank")
    page.fill("#tank-level", "600")
    page.get_by_role("button", name="Set", exact=True).click()
    expect(page.locator("#tank")).to_have_text("Tank 600 L for 2.00 ha")
    cab.advance_time(duration_s=1590)  # 29.8 L at 200 L/ha
    expect(page.locator("#tank")).to_have_text("Tank 570 L for 2.85 ha")
    assert TankLevelTracker(cab.config, "next run").get_level_l(10) == pytest.approx(560.2, abs=0.1)


def test_hung_daemon_is_reported_within_a_second_and_refuses_presses(page, cab):
    cab.is_hung = True
    time.sleep(STATE_TIMEOUT_S + 0.05)
    assert STATE_TIMEOUT_S < 0.8
    assert page.request.post(f"{cab.page.url}press", data={"mode": "off"}).status == 503
    expect(page.get_by_text("NO CONNECTION")).to_be_visible()
    assert cab.presses == []


def test_failed_press_is_cleared_on_recovery(page, cab):
    cab.is_hung = True
    expect(page.locator("#lost")).to_be_visible()
    page.get_by_role("button", name="OFF").dispatch_event("click")
    expect(page.locator("#error")).to_contain_text("Not done")
    cab.is_hung = False
    expect(page.locator("#lost")).to_be_hidden()
    assert page.locator("#error").is_hidden()


def test_rejected_token_is_not_shown_as_a_lost_connection(page, cab):
    page.set_extra_http_headers({"X-Forwarded-For": "192.0.2.1"})  # a tablet with no valid token
    expect(page.locator("#lost-title")).to_have_text("TOKEN NOT VALID")


def test_flag_button_is_sent_and_confirmed(page, cab):
    page.get_by_text("That was wrong").click()
    expect(page.locator("#flag")).to_have_text("Kept")
    assert cab.presses == [{"flag": True}]


def test_override_button_appears_only_while_the_position_is_unknown(page, cab):
    expect(page.locator("#override")).to_be_hidden()
    assert page.request.post(f"{cab.page.url}press", data={"override": True}).status == 400
    cab.advance_time(may_override_field=True)
    page.click("#override")
    assert wait_until(lambda: cab.presses) == [{"override": True}]


def test_map_draws_the_boundary_around_the_coverage(page, tmp_path):
    config = create_cab_config(tmp_path, 2, field={"overlap_control": True})
    outline = np.array(create_ring(-5, 0, 25, 40))[:, ::-1]
    with serve_cab(config, outlines=[outline]) as cab:
        for north_m in range(-4, 30):
            [(lon, lat)] = to_lon_lat([(0, north_m)])
            cab.builder.record_entry(cab.now_s, SpeedReading(cab.now_s, 5.4, 0, lat, lon))
            cab.advance_time(["disease" if 10 < north_m < 15 else "clean"], duration_s=0.7)
        page.set_viewport_size({"width": 1024, "height": 600})
        page.goto(cab.page.url)
        expect(page.get_by_text("boundary")).to_be_visible()
        page.screenshot(path=tmp_path / "field.png")
        [ring] = page.request.get(f"{cab.page.url}outlines").json()
        _, east_m, north_m, _ = page.request.get(f"{cab.page.url}track").json()[-1]
        page.click("#new-application")
        page.get_by_role("button", name="Start", exact=True).click()
        assert wait_until(lambda: cab.presses) == [{"new_application": True}]
    assert np.subtract(ring[0], (east_m, north_m)) == pytest.approx([-5, -29], abs=0.1)


def test_coverage_marks_ground_passed_with_the_master_switch_off(page, cab):
    cab.advance_time(["disease", "clean"], duration_s=1)
    cab.advance_time(master=False, duration_s=1)
    points = page.request.get(f"{cab.page.url}track").json()
    assert [codes for *_, codes in points[1:]] == ["dc", "nn"]
    expect(page.locator("#legend")).to_contain_text("not sprayed")
