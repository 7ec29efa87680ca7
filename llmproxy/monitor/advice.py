"""The sentences for what polls find. Each names the cause and the cure."""

import errno
import re

from llmproxy.fleet.access import DENIED
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.failure import Failure
from llmproxy.upstream.fetch import Page

NO_SUCH_PAGE = (404, 405, 501)

_RESOLVER_ERROR = re.compile(r"name or service|name resolution|nodename|address associated with", re.I)
# A name with several addresses fails with all of their errors in one text.
_ALL_REFUSED = f"[Errno {errno.ECONNREFUSED}]"
_OPENSSL_NOISE = re.compile(r"^\[SSL[^\]]*\] | \(_ssl\.c:\d+\)")
_OWN_COUNTS = "so only the gateway's own requests count as its load"

NO_KV_GAUGE = (
    "Its /metrics has no gauge of KV cache use, so a full cache goes unnoticed. "
    "Upgrade the engine, or let that gauge through whatever filters the page."
)
NO_PREFIX_CACHING = (
    "Prefix caching is off, so it computes every prompt in full. Start vLLM with --enable-prefix-caching."
)


def seems_stopped(page: Page) -> bool:
    """Whether a failed probe is what a server that was scaled down gives, or a proxy in front of one."""
    if page.failure:
        return page.failure is not Failure.MALFORMED and not page.detail.startswith("[SSL")
    return page.status >= 500


def down(spec: EndpointSpec, target: str, page: Page, *, was_ready: bool) -> str:
    cause, cure = _why_down(spec, target, page)
    return f"It is {'down' if was_ready else 'not ready yet'}, because {cause}. {cure}."


def _why_down(spec: EndpointSpec, target: str, page: Page) -> tuple[str, str]:
    if page.failure is Failure.REFUSED or _ALL_REFUSED in page.detail:
        cure = "Start the server, or correct the port in its URL; vLLM listens only once its model is loaded"
        return "nothing listens at its address (connection refused)", cure
    if page.failure is Failure.UNREACHABLE:
        return _why_unreachable(spec, page.detail)
    if page.failure is Failure.TIMEOUT:
        cure = "Check that the server is not frozen, and that no firewall drops the traffic"
        return f"{target} gave {page}", cure
    if page.failure:
        hint = "" if spec.tls else "; if it speaks TLS, begin the URL with https://"
        return f"{target} failed ({page})", f"Check that the port is the model server's{hint}"
    if 300 <= page.status < 400:
        return (
            f"{target} redirects ({page})",
            "Use the URL that it redirects to, which may begin with https://",
        )
    if page.status < 500:
        return f"{target} answers with {page}", "Check the URL's scheme, port and path"
    return (
        f"{target} answers with {page}",
        "Wait if it is loading its model, or else read the server's own log",
    )


def _why_unreachable(spec: EndpointSpec, detail: str) -> tuple[str, str]:
    words = _OPENSSL_NOISE.sub("", detail).rstrip(".")
    if "CERTIFICATE_VERIFY_FAILED" in detail:
        if "mismatch" in detail:
            cure = "Use a name in its URL that the certificate has"
        elif "expired" in detail:
            cure = "Renew the certificate"
        else:
            cure = "Set the pool's `ca` to the file of the authority that signed it"
        return f"its TLS certificate is not trusted ({words})", cure
    # A server of plain HTTP either answers the handshake with an error page, or closes the connection.
    if detail.startswith("[SSL") or (spec.tls and "reset" in detail.lower()):
        return f"the TLS handshake failed ({words})", "If it speaks plain HTTP, begin the URL with http://"
    if _RESOLVER_ERROR.search(detail):
        return f"its host name does not resolve ({words})", "Correct the name in its URL, or add it to DNS"
    return f"it cannot be reached ({words})", "Check its address, and the network and firewalls in between"


def wrong_key(target: str, page: Page, *, works_elsewhere: bool) -> str:
    """Changing the pool's key would lock the gateway out of the servers that accept it."""
    cure = "Restart this server with the pool's key"
    if works_elsewhere:
        cure += ", which the others accept"
    else:
        cure += " or, if no server accepts that, correct the pool's api_key or --backend-key"
    return f"It refuses the pool's API key: authentication failed on {target} ({page}). {cure}."


def missing_key(target: str, page: Page) -> str:
    return (
        f"It wants an API key, and the pool has none: authentication failed on {target} ({page}). "
        "Set the pool's api_key, or --backend-key, unless clients are to send the server's key themselves."
    )


def wrong_path(spec: EndpointSpec, target: str, page: Page) -> str:
    if spec.path:
        cure = f"Remove {spec.path} from its URL, or correct it to the part that comes before /v1"
    else:
        cure = "Check the port, and add to its URL any path that comes before /v1"
    return f"It has no {target} ({page}), so the path in its URL is probably wrong. {cure}."


def turned_away(spec: EndpointSpec, target: str, page: Page, *, has_key: bool, works_elsewhere: bool) -> str:
    if page.status not in DENIED:
        return wrong_path(spec, target, page)
    return wrong_key(target, page, works_elsewhere=works_elsewhere) if has_key else missing_key(target, page)


def no_model_list(page: Page, *, keeps_last: bool) -> str:
    cause = "it is not a list of models" if page.status == 200 else page
    if keeps_last:
        return (
            f"The gateway cannot read /v1/models ({cause}), and keeps its last list. Read the server's log."
        )
    return (
        f"The gateway cannot read /v1/models ({cause}), and takes it to serve any model. "
        "Check the port and the path in its URL, and that nothing in front of the server blocks that page."
    )


def no_metrics(page: Page) -> str:
    if page.status == 200:
        return (
            f"The gateway cannot read /metrics (no request gauges in a format that it knows), {_OWN_COUNTS}. "
            "Use the metrics of vLLM, SGLang or llama.cpp, and start vLLM without --disable-log-stats."
        )
    if page.status in NO_SUCH_PAGE:
        cure = "Start llama.cpp with --metrics or SGLang with --enable-metrics, and let that page through"
    elif page.status in DENIED:
        cure = "Let the pool's api_key read that page"
    else:
        cure = "Read the server's own log, or raise the pool's monitor.timeout if the page is slow"
    return f"The gateway cannot read /metrics ({page}), {_OWN_COUNTS}. {cure}."


def no_sleep_route(page: Page) -> str:
    return (
        f"The gateway cannot read /is_sleeping ({page}), so it cannot put the engine to sleep. "
        "Start vLLM with VLLM_SERVER_DEV_MODE=1 and --enable-sleep-mode."
    )
