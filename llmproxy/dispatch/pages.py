"""The pages that the gateway answers itself: its probes, its metrics and its list of models."""

from collections.abc import Mapping
from urllib.parse import unquote

import orjson

from llmproxy.contract import Page
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.protocol.keys import key_digest, presented_keys
from llmproxy.protocol.routes import MODELS_PATH
from llmproxy.telemetry import metrics

_JSON = "application/json"


async def give_page(dispatcher: Dispatcher, path: str, headers: Mapping[str, str]) -> Page:
    """Raises `Refused`."""
    if path.startswith(MODELS_PATH):
        await dispatcher.ready.wait()
        return Page(200, _JSON, _models(dispatcher, unquote(path[len(MODELS_PATH) + 1 :]), headers))
    if path == "/metrics":
        return Page(200, metrics.CONTENT_TYPE, await _metrics(dispatcher, headers))
    if path == "/livez" or (dispatcher.ready.is_set() and not dispatcher.is_draining):
        return Page(200, _JSON, b'{"status":"ok"}')
    return Page(503, _JSON, orjson.dumps({"status": "draining" if dispatcher.is_draining else "starting"}))


def _models(dispatcher: Dispatcher, name: str, headers: Mapping[str, str]) -> bytes:
    key, catalog = dispatcher.keyring.authenticate(headers), dispatcher.resolver.routing.catalog
    allowed = key.models if key else None
    entries = catalog.entries(allowed)
    if name and name not in entries:
        raise catalog.not_found(name, allowed)
    return orjson.dumps(entries[name] if name else {"object": "list", "data": list(entries.values())})


async def _metrics(dispatcher: Dispatcher, headers: Mapping[str, str]) -> bytes:
    """The client keys' names and use are only for a caller who has the admin key."""
    await dispatcher.catch_up()
    recorder, admin_key = dispatcher.services.recorder, dispatcher.resolver.routing.config.admin.key
    presented = map(key_digest, presented_keys(headers))
    if dispatcher.keyring.is_open or (admin_key and key_digest(admin_key.get_secret_value()) in presented):
        return await recorder.render_metrics()
    return await recorder.render_anonymous_metrics()
