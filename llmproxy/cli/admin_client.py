"""How a command reaches the admin listener of a running gateway."""

import argparse
import os
import sys
from typing import Any

from llmproxy.config.tls import client_context
from llmproxy.errors import CommandError
from llmproxy.telemetry.printable import printable

_DEFAULT_ADDRESS = "127.0.0.1:8081"
_TIMEOUT = 10


class Unreachable(CommandError):
    """No answer came, so another try may get one."""


class AdminRefusal(CommandError):
    """The admin API answered with an error."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def add_admin_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--admin",
        metavar="HOST:PORT",
        help=f"the admin listener (default: LLMPROXY_ADMIN, or {_DEFAULT_ADDRESS})",
    )
    add("--admin-key", metavar="KEY", help="its key (default: LLMPROXY_ADMIN_KEY)")


def call_admin(args: argparse.Namespace, method: str, path: str, json: object = None, /, **query: str) -> Any:
    """Calls the admin API and gives the JSON of its reply. Any failure is a CommandError with the fix."""
    import httpx

    url = _base_url(args.admin or os.environ.get("LLMPROXY_ADMIN") or _DEFAULT_ADDRESS)
    key = (args.admin_key or os.environ.get("LLMPROXY_ADMIN_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise CommandError("the admin key has characters that no HTTP header can carry")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        # HTTP_PROXY is ignored, because that proxy would see the key and has a loopback of its own.
        reply = httpx.request(
            method,
            url + path,
            params=query,
            json=json,
            headers=headers,
            timeout=_TIMEOUT,
            trust_env=False,
            verify=client_context(),
        )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise Unreachable(f"cannot reach {url}: {error}; is the gateway running with --admin?") from None
    not_admin_listener = CommandError(
        f"{url} is not an admin listener; pass the address given to `serve --admin`"
    )
    try:
        body = reply.json()
        error_code = None if reply.is_success else body["error"]["code"]
    except (ValueError, LookupError, TypeError):
        raise not_admin_listener from None
    if error_code == "invalid_admin_key":
        problem = "did not accept the admin key" if key else "needs the admin key"
        raise CommandError(f"{url} {problem}; pass --admin-key or set LLMPROXY_ADMIN_KEY")
    # The gateway's main port has errors of the same shape, but does not send the admin listener's headers.
    if error_code == "unknown_route" or "Content-Security-Policy" not in reply.headers:
        raise not_admin_listener
    if error_code:
        raise AdminRefusal(error_code, printable(body["error"]["message"]))
    # An answer that lists problems has this sentence among them.
    if (partial := body.get("partial")) and partial not in body.get("problems", ()):
        print(f"llmproxy: {printable(partial)}", file=sys.stderr)
    return body


def _base_url(given: str) -> str:
    from llmproxy.config.values import Address, parse_address

    if given.startswith("https://"):
        return given.rstrip("/")
    try:
        host, port = parse_address(given)
    except ValueError as error:
        raise CommandError(f"--admin: {error}") from None
    # The gateway's own LLMPROXY_ADMIN may name every interface, which is no address to call.
    loopback_of = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    return f"http://{Address(loopback_of.get(host, host), port)}"
