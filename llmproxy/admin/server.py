"""The admin listener: its socket, its guard and the dashboard's files."""

import logging
from collections.abc import Mapping
from importlib.resources import files
from types import MappingProxyType

from aiohttp import web
from aiohttp.typedefs import Handler

from llmproxy.admin import guard
from llmproxy.admin.api import KEYS, Api, is_change
from llmproxy.admin.operations import Operations
from llmproxy.config.schema import Admin, Config
from llmproxy.config.values import Address
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.errors import cannot_listen
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.errors import Refused, error_body, quoted
from llmproxy.protocol.keys import key_digest
from llmproxy.relay.app_listener import listener_for
from llmproxy.telemetry.printable import printable
from llmproxy.telemetry.recorder import Recorder

log = logging.getLogger(__name__)

_LOGGED = ("name", "endpoint", "pool")
_CONTENT_TYPES = MappingProxyType(
    {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
)


class AdminServer:
    url: str  # `start` sets this, with the port that was really bound.

    def __init__(
        self,
        config: Admin,
        dispatcher: Dispatcher,
        recorder: Recorder,
        operations: Operations,
    ) -> None:
        assert config.listen
        self._address = config.listen
        self._key_digest = key_digest(config.key.get_secret_value()) if config.key else None
        self._dispatcher = dispatcher
        self._api = Api(dispatcher, recorder, operations)
        self._files = _read_static_files()
        app = web.Application(middlewares=[self._guard])
        app.add_routes([*self._api.routes(), *(web.get(path, self._serve_file) for path in self._files)])
        self._app = app
        self._runner: web.ServerRunner | None = None

    def configure(self, config: Config, pools: Mapping[str, Pool]) -> None:
        admin = config.admin
        if admin.listen != self._address:
            log.warning("The change of `admin.listen` takes effect only after a restart")
        if admin.key:
            self._key_digest = key_digest(admin.key.get_secret_value())
        elif admin.listen == self._address:
            # The key is dropped only if the address is unchanged. If both changed, the old socket stays
            # open until a restart, and it may be one that must not be left without a key.
            self._key_digest = None

    async def start(self) -> None:
        self._runner = web.ServerRunner(await listener_for(self._app), shutdown_timeout=0.5)
        await self._runner.setup()
        site = web.TCPSite(self._runner, *self._address)
        try:
            await site.start()
        except OSError as error:
            await self._runner.cleanup()
            raise cannot_listen(self._address, error, "--admin") from None
        self.url = f"http://{Address(self._address.host, self._runner.addresses[0][1])}"
        log.info("Dashboard and admin API at %s", self.url)

    async def close(self) -> None:
        if self._runner and self._runner.server:
            await self._runner.cleanup()
        self._api.workers.close()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_access(request)
            await self._dispatcher.catch_up()
            response = await handler(request)
        except Refused as refusal:
            response = _error_response(refusal)
        except web.HTTPMethodNotAllowed as error:
            allowed = sorted(error.allowed_methods)
            response = _error_response(
                Refused(405, "method_not_allowed", f"Use {' or '.join(allowed)} here.")
            )
            response.headers["Allow"] = ", ".join(allowed)
        except web.HTTPNotFound:
            message = f"The admin listener has no route {quoted(request.path)}."
            response = _error_response(Refused(404, "unknown_route", message))
        if is_change(request):
            _log_change(request, response.status)
        response.headers.update(guard.SECURITY_HEADERS)
        if response.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def _check_access(self, request: web.Request) -> None:
        if self._key_digest is None:
            guard.check_host(request.headers)
        if request.path in self._files:
            # The files hold no data. Any site may link to the page, which then asks for the key.
            return
        guard.check_site(request.headers)
        if not self._authorized(request):
            raise Refused(401, "invalid_admin_key", "Send the admin key as `Authorization: Bearer`.")
        if self._key_digest is None and is_change(request):
            if request.path == KEYS:
                raise _needs_admin_key("Making or revoking a key")
            # An operator who asks clients for keys does not trust everyone who can reach loopback.
            if not self._dispatcher.keyring.is_open:
                raise _needs_admin_key("This gateway has client keys, so a change")

    def _authorized(self, request: web.Request) -> bool:
        return self._key_digest is None or guard.has_key(request.headers, self._key_digest)

    async def _serve_file(self, request: web.Request) -> web.Response:
        body, content_type = self._files[request.path]
        status = 401 if request.path == "/" and not self._authorized(request) else 200
        return web.Response(status=status, body=body, content_type=content_type, charset="utf-8")


def _needs_admin_key(subject: str) -> Refused:
    return Refused(403, "admin_key_required", f"{subject} needs an admin key. Set admin.key or --admin-key.")


def _log_change(request: web.Request, status: int) -> None:
    """Other parameters are left out, because a caller may have put a secret there by mistake."""
    named = "".join(f" {name}={quoted(request.query[name])}" for name in _LOGGED if name in request.query)
    log.info(
        "Admin call from %s: %s %s%s, status %d",
        request.remote,
        request.method,
        request.path,
        printable(named),
        status,
    )


def _read_static_files() -> dict[str, tuple[bytes, str]]:
    """Gives the content and the content type of each of the dashboard's files, by its URL's path."""
    found = {}
    for file in (files(__package__) / "static").iterdir():
        if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            found[path] = (file.read_bytes(), content_type)
    return found


def _error_response(refusal: Refused) -> web.Response:
    return web.Response(status=refusal.status, body=error_body(refusal), content_type="application/json")
