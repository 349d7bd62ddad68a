"""Drive a stock Firefox through WebDriver BiDi, since Playwright needs a newer one than ESR."""

import base64
import itertools
import json
import re
from contextlib import contextmanager

from support.processes import require_program, start_process, wait_until
from websockets.sync.client import connect

TIMEOUT_S = 60


class FirefoxPage:
    """The part of Playwright's `Page` that the layout and print tests use."""

    def __init__(self, connection):
        self._connection = connection
        self._ids = itertools.count()
        self._send_command("session.new", capabilities={})
        self._context = self._send_command("browsingContext.create", type="tab")["context"]

    def goto(self, url):
        self._send_command(
            "browsingContext.navigate", context=self._context, url=url, wait="complete"
        )

    def set_viewport_size(self, size):
        self._send_command("browsingContext.setViewport", context=self._context, viewport=size)

    def evaluate(self, function, argument=None):
        call = f"({function})({json.dumps(argument)})"
        result = self._send_command(
            "script.evaluate",
            expression=f"Promise.resolve({call}).then((value) => JSON.stringify(value ?? null))",
            target={"context": self._context},
            awaitPromise=True,
        )
        assert result["type"] == "success", result
        return json.loads(result["result"]["value"])

    def screenshot(self, path):
        result = self._send_command("browsingContext.captureScreenshot", context=self._context)
        path.write_bytes(base64.b64decode(result["data"]))

    def pdf(self, path, **_):
        result = self._send_command("browsingContext.print", context=self._context)
        path.write_bytes(base64.b64decode(result["data"]))

    def _send_command(self, method, **parameters):
        self._connection.send(
            json.dumps({"id": next(self._ids), "method": method, "params": parameters})
        )
        response = json.loads(self._connection.recv(TIMEOUT_S))  # no event is subscribed to
        assert response["type"] == "success", response
        return response["result"]


@contextmanager
def open_firefox(profile_directory):
    options = ["--headless", "--remote-debugging-port", 0, "--profile", profile_directory]
    with start_process([require_program("firefox-esr"), *options]) as process:
        match = wait_until(lambda: re.search(r"ws://\S+", "".join(process.lines)), TIMEOUT_S)
        with connect(f"{match[0]}/session", max_size=None, proxy=None) as connection:
            yield FirefoxPage(connection)
