"""The HTTP server behind every page: static files, access control and error responses."""

from __future__ import annotations

import asyncio
import hmac
import socket
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from edge.config import is_loopback
from edge.errors import EdgeError, format_validation_error

PAGES = Path(__file__).parent / "pages"
MAX_REQUEST_BYTES = 16_384
COOKIE_NAME = "edge_token"
COOKIE_MAX_AGE_S = 365 * 86_400
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
Body = TypeVar("Body", bound=BaseModel)


class ConflictError(EdgeError):
    """A request that is based on an outdated version of a file. It gets HTTP status 409."""


class PageServer:
    """Serve `<page>.html` and `routes` on a background thread, as a context manager."""

    def __init__(
        self,
        page: str,
        routes: Iterable[web.RouteDef],
        host: str,
        port: int,
        token: str | None = None,
        max_request_bytes: int = MAX_REQUEST_BYTES,
    ) -> None:
        if not (token or is_loopback(host)):
            raise EdgeError(f"a page on {host} needs a token")
        self._token = token
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            raise EdgeError(f"cannot serve a page on {host}:{port}: {error.strerror}") from error
        self.address = f"http://{_get_url_host(host)}:{self._socket.getsockname()[1]}/"
        self.url = self.address + (f"?token={quote(token)}" if token else "")
        app = web.Application(middlewares=[self._guard_request], client_max_size=max_request_bytes)
        app.on_response_prepare.append(_add_security_headers)
        file_names = {f"/{path.name}": path.name for path in PAGES.iterdir()}
        file_names |= {"/": f"{page}.html", "/page.js": f"{page}.js"}
        app.add_routes(routes)
        app.add_routes(web.get(url, _create_file_handler(name)) for url, name in file_names.items())
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> Any:
        async def start_site() -> None:
            await self._runner.setup()
            await web.SockSite(self._runner, self._socket).start()

        self._thread.start()
        asyncio.run_coroutine_threadsafe(start_site(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @web.middleware
    async def _guard_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # DNS rebinding points another site's name at loopback, so Host must be loopback too.
        hostname = urlsplit(f"//{request.host}").hostname or ""
        is_local = is_loopback(request.remote or "") and is_loopback(hostname)
        is_local &= not {"Forwarded", "X-Forwarded-For"} & {key.title() for key in request.headers}
        request_token = request.query.get("token") or request.cookies.get(COOKIE_NAME, "")
        has_token = hmac.compare_digest(
            quote(request_token, errors="replace"), quote(self._token or "")
        )
        if not (is_local or (self._token and has_token)):
            raise web.HTTPForbidden(text="This page needs its token: add ?token=… to the address.")
        is_page_load = request.method == "GET" and request.path == "/"
        origin = request.headers.get("Origin", "null")
        is_cross_site = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if not is_page_load and (
            is_cross_site or (origin != "null" and urlsplit(origin).netloc != request.host)
        ):
            raise web.HTTPForbidden(text="Another site may not use this page.")
        # Cross-origin JSON needs a CORS preflight, which this server never grants.
        if request.method == "POST" and request.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType(text="Send application/json.")
        try:
            response = await handler(request)
        except ConflictError as error:
            raise web.HTTPConflict(text=str(error)) from error
        except EdgeError as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        except OSError as error:
            raise web.HTTPInsufficientStorage(text=str(error)) from error
        if is_page_load and self._token and has_token:
            response.set_cookie(
                COOKIE_NAME,
                request_token,
                max_age=COOKIE_MAX_AGE_S,
                httponly=True,
                samesite="Strict",
            )
        return response


async def read_body(request: web.Request, model: type[Body]) -> Body:
    try:
        return model.model_validate_json(await request.read())
    except ValidationError as error:
        raise EdgeError(format_validation_error(error)) from error


def _get_url_host(host: str) -> str:
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host


def _create_file_handler(name: str) -> Handler:
    async def send_file(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(PAGES / name)

    return send_file


async def _add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
