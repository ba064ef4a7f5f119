"""The dashboard's routes, and what they share: the session, forms, headers and errors."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qsl, quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, compile_path

from distrib.common.logs import Logger
from distrib.common.text import grouped
from distrib.connector.access import Access
from distrib.connector.protocol import answer, explain, read_body
from distrib.connector.settings import Settings
from distrib.connector.tokens import ForbiddenError
from distrib.connector.ui import activity, broadcast, overview, sending, steering, work
from distrib.connector.ui.rendering import MEDIA_TYPES, asset, make_templates
from distrib.connector.ui.sessions import COOKIE, LIFETIME, Sessions
from distrib.connector.ui.visit import Redirect, Screen, View, Visit, address
from distrib.connector.workers import Workers
from distrib.errors import RegisterError
from distrib.fleet.client import Fleet

_VIEWS: list[tuple[str, str, View]] = [
    ("GET", "/", overview.fleet),
    ("GET", "/nodes/{id}", overview.node),
    ("GET", "/queues", work.queues),
    ("GET", "/queues/{id}", work.queue),
    ("GET", "/schedules", work.schedules),
    ("GET", "/retained", work.retained),
    ("GET", "/activity", activity.history),
    ("GET", "/activity/{id}", broadcast.show),
    ("POST", "/activity/{id}", steering.steer),
    ("GET", "/send", sending.command_form),
    ("POST", "/send", sending.submit),
    ("GET", "/purge", sending.purge_form),
    ("POST", "/purge", sending.submit),
]
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
}
_FOREIGN_FORM = "this form is out of date, or is another site's: reload the page and try again"
#: The API's words for these are not those of someone who is new on call.
_PLAIN_WORDS = {
    500: "the dashboard has failed: the log of `distrib serve` says why",
    503: "the dashboard cannot use the database just now",
}

Endpoint = Callable[[Request], Awaitable[Response]]


class Pages:
    def __init__(self, fleet: Fleet, workers: Workers, settings: Settings, log: Logger) -> None:
        self._fleet, self._workers, self._settings, self._log = fleet, workers, settings, log
        # This loads the key, so a bad one fails the start and not the first broadcast.
        self._sessions = Sessions(settings.tokens, fleet.signer)
        self._templates = make_templates(settings.path_prefix)

    def routes(self) -> list[Route]:
        endpoints = [
            *((method, path, self._signed_in(path, view)) for method, path, view in _VIEWS),
            ("GET", "/sign-in", self._sign_in_form),
            ("POST", "/sign-in", self._sign_in),
            ("POST", "/sign-out", self._sign_out),
        ]
        routes = [
            Route(path, self._explained(path, it), methods=[verb]) for verb, path, it in endpoints
        ]
        return [*routes, Route("/static/{name}", _asset)]

    def error_page(self, request: Request, status: int, message: str) -> Response:
        context = {
            "status": status,
            "message": _PLAIN_WORDS.get(status, message),
            "recovers": status == 503 and request.method == "GET",
        }
        return self._render(request, Screen("error", context, status))

    def _explained(self, route: str, endpoint: Endpoint) -> Endpoint:
        async def serve(request: Request) -> Response:
            try:
                response = await endpoint(request)
            except Exception as error:
                response = self.error_page(request, *explain(error, self._log))
            if request.method == "POST":  # an open page asks each second, and would fill the log
                access = self._access(request)
                name, status = access and access.name, response.status_code
                self._log.info("request", route=route, token=name, status=status)
            return response

        return serve

    def _signed_in(self, route: str, view: View) -> Endpoint:
        async def serve(request: Request) -> Response:
            is_post = request.method == "POST"
            path = route.format_map({k: quote(v, "") for k, v in request.path_params.items()})
            query = grouped(request.query_params.multi_items())
            here = address(path, query)
            sign_in = address("/sign-in", next=here != "/" and here)
            if not (access := self._access(request)):
                return self._redirect(sign_in)
            access.token.check_fleet()
            given = await self._own_form(request) if is_post else dict(request.query_params)
            visit = Visit(access, given | request.path_params, path, query)

            def respond() -> Response:
                if self._fleet.store.audit.has_signed_out(request.cookies[COOKIE]):
                    return self._setting_cookie(request, sign_in, "", 0)
                if isinstance(outcome := view(visit), Redirect):
                    return self._redirect(outcome.path)
                return self._render(request, outcome, visit=visit)

            return await self._workers.call(respond)

        return serve

    async def _sign_in_form(self, request: Request) -> Response:
        place = _own_view(request.query_params.get("next", ""))
        return self._render(request, Screen("sign-in", {"problem": None, "next": place}))

    async def _sign_in(self, request: Request) -> Response:
        form = await _form(request)
        name, place = self._settings.name_of(form.get("token", "")), _own_view(form.get("next", ""))
        if name is None:
            context = {"problem": "No such token.", "next": place}
            return self._render(request, Screen("sign-in", context, 401))
        self._settings.tokens[name].check_fleet()
        return self._setting_cookie(request, place, self._sessions.open(name), LIFETIME)

    async def _sign_out(self, request: Request) -> Response:
        await self._own_form(request)
        if self._access(request):
            # The register remembers it, so that a copy of the cookie ends too, on each replica.
            note = partial(self._fleet.store.audit.sign_out, request.cookies[COOKIE], LIFETIME)
            try:
                await self._workers.call(note)
            except RegisterError as error:
                self._log.warning("signed out of one browser only", error=str(error))
        return self._setting_cookie(request, "/sign-in", "", 0)

    def _setting_cookie(self, request: Request, path: str, value: str, lifetime: float) -> Response:
        response = self._redirect(path)
        response.set_cookie(
            COOKIE,
            value,
            int(lifetime),
            path=self._settings.path_prefix or "/",
            # The browser knows its scheme, whatever a proxy has made of it.
            secure=request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="lax",
        )
        return response

    def _access(self, request: Request) -> Access | None:
        name = self._sessions.name_in(request.cookies.get(COOKIE, ""))
        return Access(self._fleet, name, self._settings.tokens[name]) if name else None

    async def _own_form(self, request: Request) -> dict[str, str]:
        form = await _form(request)
        if not self._sessions.is_csrf_token(request.cookies.get(COOKIE, ""), form.pop("csrf", "")):
            raise ForbiddenError(_FOREIGN_FORM)
        return form

    def _render(self, request: Request, page: Screen, **shared: object) -> Response:
        text = self._templates.get_template(f"{page.template}.html").render(
            page.context | shared,
            access=self._access(request),
            csrf=self._sessions.csrf_token(request.cookies.get(COOKIE, "")),
            register=self._fleet.config.register.name,
        )
        return answer(text.encode(errors="replace"), "text/html", page.status, _HEADERS)

    def _redirect(self, path: str) -> Response:
        return answer("", "text/plain", 303, {"Location": self._settings.path_prefix + path})


def _own_view(place: str) -> str:
    """`place` if it is a view's address, else the first view's: a sign-in leads nowhere else."""
    path = place.partition("?")[0]
    views = (compile_path(route)[0] for method, route, _ in _VIEWS if method == "GET")
    is_own = re.fullmatch(r"[!-\[\]-~]+", place) and any(it.match(path) for it in views)
    return place if is_own else "/"


async def _form(request: Request) -> dict[str, str]:
    if request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise ForbiddenError(_FOREIGN_FORM)
    return dict(parse_qsl((await read_body(request)).decode(errors="replace")))


async def _asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in MEDIA_TYPES:
        raise HTTPException(404)
    headers = {"Cache-Control": "max-age=31536000, immutable"}
    return answer(asset(name), MEDIA_TYPES[name], 200, headers)
