"""Helpers for tests of the labelling and review pages in a real browser."""

from playwright.sync_api import expect

VIEWPORTS = {
    "laptop": {"width": 1280, "height": 800},
    "tablet": {"width": 820, "height": 1180},
    "phone": {"width": 390, "height": 740},
}


def wait_until_idle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def open_page(page, url):
    page.goto(url)
    wait_until_idle(page)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_until_idle(page)


def expect_current_image(page, name):
    expect(page.locator("#images option:checked")).to_contain_text(name)
