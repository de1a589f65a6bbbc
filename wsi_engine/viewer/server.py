"""The server. It listens on 127.0.0.1, and answers only under an address that begins with a random token."""

import asyncio
import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import ValidationError
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, HTTPError, RequestHandler

from wsi_engine.common.names import INDEX_PAGE, OWNER_FILE, REPORT_PAGE, RUN_FILES, THUMBNAIL
from wsi_engine.errors import UsageError, WsiEngineError, explain
from wsi_engine.outputs.detail import TILE_PX, Detail
from wsi_engine.outputs.pages.index import severity
from wsi_engine.outputs.pages.rendering import render
from wsi_engine.outputs.painting import to_jpeg
from wsi_engine.storage.listings import Listings
from wsi_engine.storage.output_folder import check_results
from wsi_engine.summary import Summary
from wsi_engine.viewer import reviewing

_R = TypeVar("_R")
_MAX_BODY_BYTES = 1 << 20
_LINGER_S = 120


class _Site:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.token = secrets.token_urlsafe(24)
        self.tickets = {secrets.token_urlsafe(24)}
        """Each leads to the token once. A browser is started with one, since other users can see its command line."""
        self.listings = Listings([root])
        self.lister = ThreadPoolExecutor(1)
        """The one thread that uses the listings, so that a page waits for the decisions before it."""

    def refresh(self) -> None:
        self.listings.note_change()
        self.listings.refresh()

    def neighbours(self, folder: Path) -> dict[str, str]:
        """The reports before and after this one, in the order of the index."""
        summaries = self.listings.summaries(self.root)
        order = sorted(summaries, key=lambda each: severity(summaries[each]), reverse=True)
        order = [each for each in order if REPORT_PAGE in summaries[each].files]
        at = order.index(folder) if folder in order else -1
        places = {"previous": at - 1, "next": at + 1}
        return {
            way: f"../{quote(os.fsencode(order[to].name), safe='')}/{REPORT_PAGE}"
            for way, to in places.items()
            if 0 <= to < len(order)
        }


@lru_cache(maxsize=16)
def _detail(folder: Path) -> Detail:
    return Detail(Summary.read(folder), _LINGER_S)


class _Handler(RequestHandler):
    @property
    def site(self) -> _Site:
        site: _Site = self.settings["site"]
        return site

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-cache")
        self.set_header("Content-Security-Policy", "frame-ancestors 'none'")
        self.set_header("Cross-Origin-Resource-Policy", "same-origin")
        self.set_header("Referrer-Policy", "same-origin")
        self.set_header("X-Content-Type-Options", "nosniff")

    def prepare(self) -> None:
        """Any port may be named, as through an SSH tunnel. Another host's name means that a web page has led here."""
        request, own = self.request, f"http://{self.request.host}"
        if request.host_name not in ("127.0.0.1", "localhost") or request.headers.get("Origin", own) != own:
            raise HTTPError(403)
        token = request.path.removeprefix("/").partition("/")[0]
        if token in self.site.tickets:
            self.site.tickets.remove(token)
            self.redirect(f"/{self.site.token}/{INDEX_PAGE}")
        elif not secrets.compare_digest(token.encode(), self.site.token.encode()):
            raise HTTPError(403)

    def get(self, *_: str) -> Any:
        raise HTTPError(404)

    def decode_argument(self, value: bytes, name: str | None = None) -> str:
        return os.fsdecode(value)

    def log_exception(self, typ: Any, value: BaseException | None, tb: Any) -> None:
        if not isinstance(value, HTTPError | WsiEngineError | OSError | ValidationError):
            super().log_exception(typ, value, tb)

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, HTTPError(status_code)))[1]
        if isinstance(error, UsageError | ValidationError):
            self.set_status(400)
        elif isinstance(error, FileNotFoundError):
            self.set_status(404)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        text = "Use the whole address that `wsi-engine view` printed." if status_code == 403 else explain(error)
        self.finish(text.encode(errors="backslashreplace"))

    def folder(self, name: str) -> Path:
        folder = self.site.root / name
        if "\0" in name or folder.resolve().parent != self.site.root or not (folder / OWNER_FILE).is_file():
            raise HTTPError(404)
        return folder

    def read(self, path: Path) -> bytes:
        if path.is_symlink():
            raise HTTPError(404)
        return path.read_bytes()

    def send(self, kind: str, content: bytes) -> None:
        self.set_header("Content-Type", kind)
        self.finish(content)

    async def call(self, work: Callable[..., _R], *arguments: Any) -> _R:
        """In the listings' thread."""
        return await asyncio.wrap_future(self.site.lister.submit(work, *arguments))


class _Listing(_Handler):
    async def get(self, *parts: str) -> None:
        name = parts[0] or INDEX_PAGE
        if name == "review.js":
            self.send("text/javascript", files(__package__).joinpath(name).read_bytes())
        elif name in RUN_FILES:
            kind = "text/html" if name == INDEX_PAGE else "text/csv" if name.endswith(".csv") else "text/plain"
            self.send(f"{kind}; charset=utf-8", await self.call(self.read, self.site.root / name))
        else:
            raise HTTPError(404)


class _Thumbnail(_Handler):
    def get(self, *parts: str) -> None:
        self.send("image/jpeg", self.read(self.folder(parts[0]) / THUMBNAIL))


class _Report(_Handler):
    def get(self, *parts: str) -> None:
        """The page that can be mailed, with leave to talk to us, and the tools that do."""
        folder = self.folder(parts[0])
        key, page = Summary.read(folder).key, self.read(folder / REPORT_PAGE)
        page = page.replace(b"img-src ", b"connect-src 'self'; img-src 'self' ", 1)
        page = page.replace(b"script-src ", b"script-src 'self' ", 1)
        self.send("text/html; charset=utf-8", page + render("review", {"key": key}, __package__).encode())


class _Slide(_Handler):
    async def get(self, *parts: str) -> None:
        """How to read the slide's tiles. It is checked anew for each page."""
        folder = self.folder(parts[0])
        _detail.cache_clear()
        try:
            facts: dict[str, Any] = {"steps": (await asyncio.to_thread(_detail, folder)).quick_steps()}
        except WsiEngineError as error:
            facts = {"steps": [], "problem": str(error)}
        self.finish(facts | {"tilePx": TILE_PX} | await self.call(self.site.neighbours, folder))


class _Tile(_Handler):
    async def get(self, *parts: str) -> None:
        folder, (step, column, row) = self.folder(parts[0]), map(int, parts[1:])

        def read() -> bytes:
            detail = _detail(folder)
            if step not in detail.quick_steps() or (pixels := detail.tile(step, column, row)) is None:
                raise HTTPError(404)
            return to_jpeg(pixels)

        self.send("image/jpeg", await asyncio.to_thread(read))


class _Decisions(_Handler):
    async def get(self, *parts: str) -> None:
        self.finish(await asyncio.to_thread(reviewing.describe, self.folder(parts[0])))

    async def post(self, name: str) -> None:
        change = reviewing.Change.model_validate_json(self.request.body)
        await asyncio.to_thread(reviewing.apply, self.folder(name), change)
        self.site.lister.submit(self.site.refresh)
        await self.get(name)


async def serve(root: Path, port: int, started: Callable[[str, str], None]) -> None:
    """Serve until cancelled. `started` is given the address, and another that leads to it once."""
    site = _Site(check_results(root))
    site.refresh()
    slide = r"/[^/]+/([^/]+)"
    routes: list[Any] = [
        (r"/[^/]+/([^/]*)", _Listing),
        (f"{slide}/{REPORT_PAGE}", _Report),
        (f"{slide}/{THUMBNAIL}", _Thumbnail),
        (f"{slide}/slide", _Slide),
        (f"{slide}/decisions", _Decisions),
        (slide + r"/tiles/(\d{1,4})/(\d{1,6})/(\d{1,6})\.jpg", _Tile),
    ]
    # No log of requests, since each holds the token.
    application = Application(routes, site=site, default_handler_class=_Handler, log_function=lambda _: None)
    try:
        sockets = bind_sockets(port, "127.0.0.1")
    except OSError as error:
        raise UsageError(f"Port {port}: {explain(error)}. Give another --port, or none.") from error
    server = HTTPServer(application, max_body_size=_MAX_BODY_BYTES)
    server.add_sockets(sockets)
    origin = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
    try:
        started(f"{origin}/{site.token}/", f"{origin}/{min(site.tickets)}/")
        await asyncio.Event().wait()
    finally:
        server.stop()
        await server.close_all_connections()
        site.lister.shutdown()
