"""The cab page of a running daemon, and who may reach it."""

import http.client
import json
import os
import signal
import socket
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect
from support.colour_model import write_daemon_config
from support.processes import (
    Mosquitto,
    compute_longest_gap_ms,
    run_edge,
    start_daemon,
    subscribe_to_feed,
    wait_until,
)

from edge.daemon.broker_process import find_free_port
from edge.errors import EdgeError
from edge.field.recorded import open_log
from edge.simulation.example import create_example_config
from edge.web.auth import get_token_path, load_token
from edge.web.server import PageServer

JOB = "<img src=x> north"
RATES = f"""
[rates]
base_l_ha = 300
[[jobs]]
name = "{JOB}"
block = "N"
rates = {{ base_l_ha = 120 }}
"""
JSON_HEADERS = {"Content-Type": "application/json"}


@contextmanager
def run_daemon(directory, source, speed):
    port = find_free_port()
    with Mosquitto(directory) as broker, subscribe_to_feed(broker.port) as get_messages:
        options = {"web": f"port = {port}", "rates": RATES, "speed": speed}
        with start_daemon(write_daemon_config(directory, source, broker.url, **options)) as process:
            wait_until(lambda: process.has_output("Cab page") and get_messages("command"), 60)
            url = f"http://127.0.0.1:{port}/"
            yield SimpleNamespace(url=url, get_messages=get_messages, process=process)


def send_request(url, path, headers=(), body=None):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=10)) as connection:
        connection.request("POST" if body else "GET", path, body, dict(headers))
        return connection.getresponse()


def test_button_presses_reach_the_feed_and_the_log(page, tmp_path, long_video):
    def list_open_sections():
        commands = cab.get_messages("command")
        return [[section["on"] for section in command["sections"]] for command in commands]

    urls = []
    page.on("request", lambda request: urls.append(request.url))
    with run_daemon(tmp_path, long_video, 'source = "fixed"\nkmh = 2') as cab:
        page.goto(cab.url)
        wait_until(lambda: page.evaluate("document.querySelector('#cameras img')?.naturalWidth"))
        page.select_option("#job", JOB)
        expect(page.locator(".section").first).to_contain_text("120 L/ha")
        wait_until(lambda: cab.get_messages("status")[-1]["base_l_ha"] == 120)
        page.click("#flag")
        page.click("#setup")
        page.get_by_text("Pulse").last.click()
        wait_until(lambda: [False, True] in list_open_sections())
        page.get_by_role("button", name="OFF").click()
        expect(page.locator("#state")).to_have_text("OFF NOT SPRAYING", use_inner_text=True)
        wait_until(lambda: cab.get_messages("command")[-1]["sections"][0]["reason"] == "off")
        expect(page.get_by_text("Pulse at a standstill").first).to_be_disabled()
        cab.process.terminate()
        assert cab.process.wait(20) == 0
    assert [url for url in urls if cab.url.rstrip("/") not in url] == []
    assert json.loads((tmp_path / "logs/rig.mode.json").read_text())["job"] == JOB
    assert "reproduced exactly" in run_edge("replay", tmp_path / "logs/000001.sqlite").stdout
    with open_log(tmp_path / "logs/000001.sqlite") as log:
        [(flag_s, _)] = log.iter_entries("Flag")
        photos = [photo for _, photo in log.iter_entries("Photo") if photo.reason == "flag"]
        assert photos
        assert all(
            log.find_file(photo.file) and 0 <= flag_s - photo.at_s <= 5.5 for photo in photos
        )


@pytest.fixture(scope="module")
def cab(tmp_path_factory, long_video):
    """A daemon with no speed reading, whose last job has since been renamed."""
    directory = tmp_path_factory.mktemp("cab")
    (directory / "logs").mkdir()
    (directory / "logs/rig.mode.json").write_text('{"mode": "auto", "job": "Old name"}')
    with run_daemon(directory, long_video, 'source = "mqtt"') as running:
        yield running


def test_page_shows_why_the_daemon_started_off(page, cab):
    page.goto(cab.url)
    expect(page.locator("#mode")).to_have_text("OFF")
    alert = page.locator("#alerts .alert", has_text="Old name")
    expect(alert).to_contain_text("Check the job")
    expect(alert).to_be_in_viewport()


def test_stopped_daemon_covers_the_page_until_it_resumes(page, cab):
    page.goto(cab.url)
    expect(page.locator("#lost")).to_be_hidden()
    os.kill(cab.process.pid, signal.SIGSTOP)  # the page's own process keeps running
    try:
        expect(page.get_by_text("NO CONNECTION")).to_be_visible()
    finally:
        os.kill(cab.process.pid, signal.SIGCONT)
    expect(page.locator("#lost")).to_be_hidden()


def test_another_site_cannot_read_or_press(page, cab, tmp_path):
    (tmp_path / "index.html").write_text("another site")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as other_site:
        threading.Thread(target=other_site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other_site.server_port}/")
        outcomes = page.evaluate(
            """async (url) => {
              const body = '{"mode": "auto"}', headers = { "Content-Type": "application/json" };
              await fetch(url + "press", { method: "POST", body, mode: "no-cors" }).catch(() => {});
              const image = Object.assign(new Image(), { src: url + "views/0" });
              const press = fetch(url + "press", { method: "POST", body, headers });
              const attempts = [fetch(url + "state"), press, image.decode()];
              return (await Promise.allSettled(attempts)).map((attempt) => attempt.status);
            }""",
            cab.url,
        )
        other_site.shutdown()
    assert outcomes == ["rejected"] * 3
    command_count = len(cab.get_messages("command"))
    wait_until(lambda: len(cab.get_messages("command")) > command_count + 5)
    assert {command["sections"][0]["reason"] for command in cab.get_messages("command")} == {"off"}
    assert "frame-ancestors 'none'" in send_request(cab.url, "/").headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("path", "headers", "body", "status"),
    [
        ("/state", {"Host": "rebound.example"}, None, 403),
        ("/photos/../rig.mode.json", {}, None, 404),
        ("/press", JSON_HEADERS, " " * 20_000, 413),
        ("/press", JSON_HEADERS, '{"pulse": "top"}', 400),
        ("/tank", JSON_HEADERS, '{"level_l": 5}', 400),
    ],
    ids=["foreign-host", "outside-photos", "oversized", "pulse-while-off", "no-tank"],
)
def test_bad_request_is_refused(cab, path, headers, body, status):
    wait_until(lambda: send_request(cab.url, "/state").status == 200)
    assert send_request(cab.url, path, headers, body).status == status


def test_stalled_viewer_and_suspended_server_delay_no_command(cab):
    first_index = len(cab.get_messages("command"))
    with socket.create_connection(("127.0.0.1", urlsplit(cab.url).port)) as viewer:
        viewer.sendall(b"GET /views/0 HTTP/1.1\r\nHost: localhost\r\n\r\n" * 300)
        daemon_process = psutil.Process(cab.process.pid)
        [server] = [
            child for child in daemon_process.children() if child.nice() > daemon_process.nice()
        ]
        server.suspend()
        wait_until(lambda: len(cab.get_messages("command")) > first_index + 40)
        server.resume()
    assert (
        compute_longest_gap_ms(lambda topic_suffix: cab.get_messages(topic_suffix)[first_index:])
        < 300
    )


def test_remote_client_needs_the_token(tmp_path):
    config = create_example_config(web={"host": "0.0.0.0"}, log_dir=tmp_path)
    token = load_token(config)
    tablet = {"Host": "sprayer.local"}
    assert load_token(config) == token
    assert get_token_path(config).stat().st_mode & 0o077 == 0
    with PageServer("cab", [], "127.0.0.1", 0, token) as server:
        get = partial(send_request, server.address)
        assert [get(path, tablet).status for path in ("/", "/?token=%C3%A9")] == [403, 403]
        response = get(f"/?token={token}", tablet)
        assert response.status == 200
        assert "HttpOnly" in response.headers["Set-Cookie"]
        assert get("/page.js", tablet | {"Cookie": f"edge_token={token}"}).status == 200
        assert get("/", {"X-Forwarded-For": "192.0.2.1"}).status == 403


def test_server_beyond_loopback_needs_a_token():
    with pytest.raises(EdgeError, match="needs a token"):
        PageServer("cab", [], "0.0.0.0", 0)
