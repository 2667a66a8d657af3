"""`stepwatch serve`: a list of runs, and report pages that stay current. It only reads."""

import functools
import ipaddress
import json
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stepwatch.report import page
from stepwatch.report.buckets import Span
from stepwatch.report.served_runs import ServedRuns, UnknownRunError
from stepwatch.utils.errors import StepwatchError

_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


class _BadRequestError(StepwatchError):
    pass


_STATUS: dict[type, int] = {_BadRequestError: 400, UnknownRunError: 404}


class _Pages:
    def __init__(self, runs: ServedRuns) -> None:
        self._runs = runs
        self._lock = threading.Lock()

    def routes(self) -> list[Route]:
        answers = {
            "/": (self._list, "text/html"),
            "/list.json": (self._list_data, "application/json"),
            "/report": (self._report, "text/html"),
            "/report.json": (self._report_data, "application/json"),
        }
        routes = [Route(path, functools.partial(self._answer, *e)) for path, e in answers.items()]
        return [*routes, Route("/plotly.js", _plotly)]

    def _answer(self, make: Callable[[Request], str], kind: str, request: Request) -> Response:
        try:
            with self._lock:
                text, status = make(request), 200
        except (StepwatchError, OSError) as error:
            status = _STATUS.get(type(error), 409)
            text, kind = str(error), "text/plain"
        return Response(text.encode(errors="replace"), status, _HEADERS, kind)

    def _list(self, request: Request) -> str:
        return page.list_html(page.list_parts(*self._runs.summaries()))

    def _list_data(self, request: Request) -> str:
        return _json({"title": "Runs", "parts": page.list_parts(*self._runs.summaries())})

    def _report(self, request: Request) -> str:
        return self._page(request).html()

    def _report_data(self, request: Request) -> str:
        query, span = request.query_params, Span()
        if "from" in query or "to" in query:
            ends = [query.get(key, "") for key in ("from", "to")]
            if not all(each.isdecimal() and len(each) < 17 for each in ends):
                raise _BadRequestError("`from` and `to` must be steps")
            span = Span(*map(int, ends))
        current = self._page(request)
        lines = current.charts.lines(query.getlist("chart"), span)
        return _json({"parts": current.parts(), **current.data(lines)})

    def _page(self, request: Request) -> page.Page:
        if not (names := list(dict.fromkeys(request.query_params.getlist("run")))):
            raise _BadRequestError("no run was chosen; go back, and tick at least one")
        return page.Page(self._runs.digests(names), names, is_served=True)


def _plotly(request: Request) -> Response:
    return Response(page.plotly(), 200, {"Cache-Control": "max-age=86400"}, "text/javascript")


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def application(folders: Sequence[Path], hosts: Sequence[str]) -> Starlette:
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=hosts),
        Middleware(GZipMiddleware, compresslevel=1),
    ]
    return Starlette(routes=_Pages(ServedRuns(folders)).routes(), middleware=middleware)


def serve(folders: Sequence[Path], host: str, port: int, say: Callable[[str], None]) -> None:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        name = f"[{host}]" if ":" in host else host
        # Any web site could point a name of its own at loopback, and then read the runs.
        app = application(folders, [name, *_LOOPBACK_NAMES] if is_loopback else ["*"])
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise StepwatchError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Choose another with --port."
        ) from None
    say(f"Serving on http://{name}:{listener.getsockname()[1]}/ until you press Ctrl-C.")
    if not is_loopback:
        say("There is no login: anyone who can reach this address can read these runs.")
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none")
    uvicorn.Server(config).run([listener])
