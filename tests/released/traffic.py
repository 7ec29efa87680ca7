"""Surveys a running proxy from outside: its routes, replies, admin API and metrics."""

import json

from tests.released.rig import CHAT, Rig, chat_body, engine, pool_of
from tests.support.waiting import eventually

METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
PATHS = (
    *(CHAT, "/v1/completions", "/v1/embeddings", "/v1/messages", "/v1/messages/count_tokens"),
    *("/v1/responses", "/v1/responses/{id}", "/v1/responses/{id}/cancel", "/v1/responses/{id}/input_items"),
    *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/audio/speech", "/v1/audio/voices/a"),
    *("/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/tokenize", "/detokenize", "/v1/models", "/v1/models/m", "/health", "/livez", "/metrics"),
)
ORIGIN = "https://app.test"
# HTTP lets a server choose how it frames a reply and whether it names itself.
_NO_PROMISE = ("connection", "content-length", "transfer-encoding", "server")
# The values of these headers are lists, in which a client looks for an item.
_LISTS = ("allow", "access-control-allow-methods", "access-control-expose-headers", "vary")
# This scorer fails, so that the metric of plugin errors has a series.
_FAULTY_PLUGIN = """
class Faulty:
    def score(self, request, candidates):
        raise RuntimeError
"""


async def survey(folder):
    async with Rig(folder) as rig:
        return {**await shapes(rig), "routes": await routes(rig)}


async def shapes(rig):
    """The metrics come last, because many have no series until the other requests were made."""
    gateway = await start(rig)
    return {
        "replies": await replies(gateway),
        "admin": await admin_api(gateway),
        "metrics": await metrics(gateway),
    }


async def start(rig):
    """Starts a proxy that has a use for every metric."""
    (rig.folder / "faulty.py").write_text(_FAULTY_PLUGIN)
    failed = []

    async def fails_once(received):
        if failed:
            await engine(received)
        else:
            failed.append(received)
            await received.reply({"error": {"message": "Busy"}}, 503)

    flaky = [await rig.backend(name, fails_once, models=["flaky"]) for name in "ab"]
    sleeper, _ = await rig.sleeping_pool()
    gateway = await rig.gateway(
        pools={
            "main": pool_of(await rig.backend("main")),
            "flaky": pool_of(*flaky, scheduler={"scorers": ["faulty:Faulty"]}),
            "empty": {"discovery": [{"type": "file", "path": "absent"}]},
            "sleeper": sleeper,
        },
        models={"nowhere": {"pool": "empty"}},
        state={"url": (await rig.valkey()).url},
        cors={"origins": [ORIGIN]},
        limits={"max_body": "64KiB"},
    )

    async def scraped():
        endpoints = (await gateway.ask_admin("/api/endpoints"))["endpoints"]
        return all(each["waiting"] == 0 for each in endpoints if each["pool"] != "sleeper")

    await eventually(scraped)
    return gateway


async def routes(rig):
    """Tries every method on every path, and says of those that succeed who answered."""
    backend = await rig.backend("only")
    gateway = await rig.gateway(pools={"default": pool_of(backend)})
    found = {}
    for path in PATHS:
        for method in METHODS:
            target = path
            if "{id}" in path:
                created = await gateway.post("/v1/responses", {"model": "m", "input": "Hi"})
                target = path.format(id=(await created.json())["id"])
            backend.requests.clear()
            body = chat_body(prompt="Hi", input="Hi") if method == "POST" else None
            async with gateway.client.request(method, target, json=body) as reply:
                await reply.read()
            if reply.ok:
                forwarded = (method, target) in [(each.method, each.target) for each in backend.requests]
                found[f"{method} {path}"] = f"{reply.status} from the {'back end' if forwarded else 'proxy'}"
    return found


async def replies(gateway):
    client = gateway.client
    preflight = {"Origin": ORIGIN, "Access-Control-Request-Headers": "authorization"}
    requests = {
        "chat": lambda: client.post(CHAT, json=chat_body()),
        "stream": lambda: client.post(CHAT, json=chat_body(stream=True)),
        "retried": lambda: client.post(CHAT, json=chat_body(model="flaky")),
        "from a page": lambda: client.post(CHAT, json=chat_body(), headers={"Origin": ORIGIN}),
        "preflight": lambda: gateway.stranger.options(CHAT, headers=preflight),
        "models": lambda: client.get("/v1/models"),
        "health": lambda: gateway.stranger.get("/health"),
        "metrics": lambda: gateway.stranger.get("/metrics"),
        "no key": lambda: gateway.stranger.post(CHAT, json=chat_body()),
        "no key, from Anthropic's SDK": lambda: gateway.stranger.post("/v1/messages", json=chat_body()),
        "unknown model": lambda: client.post(CHAT, json=chat_body(model="other")),
        "unknown response": lambda: client.get("/v1/responses/resp_other"),
        "unknown route": lambda: client.post("/sleep"),
        "wrong method": lambda: client.get(CHAT),
        "long session id": lambda: client.post(CHAT, json=chat_body(), headers={"Session-ID": "x" * 300}),
        "large body": lambda: client.post(CHAT, json=chat_body("x" * 70_000)),
        "no endpoint": lambda: client.post(CHAT, json=chat_body(model="nowhere")),
    }
    return {name: await describe(await send()) for name, send in requests.items()}


async def admin_api(gateway):
    await gateway.post(CHAT, chat_body(), {"X-Request-Id": "known"})
    found = {}
    for route in (
        "GET /",
        "GET /metrics",
        "GET /api/endpoints",
        "GET /api/decisions",
        "GET /api/decisions/known",
        "GET /api/decisions/unknown",
        "POST /api/explain",
        "POST /api/explain?path=/v1/completions&key_name=team",
        "POST /api/drain?endpoint=main&pool=main",
        "POST /api/restore?endpoint=main",
        "POST /api/drain?endpoint=unknown",
    ):
        body = chat_body(prompt="Hi") if "explain" in route else None
        found[route] = await describe(await gateway.admin.request(*route.split(), json=body))
    wrong_key = {"Authorization": "Bearer wrong"}
    found["wrong key"] = await describe(await gateway.admin.get("/api/endpoints", headers=wrong_key))
    return found


async def metrics(gateway):
    return {
        family.name: {
            "type": family.type,
            "series": sorted({sample.name for sample in family.samples}),
            "labels": sorted({label for sample in family.samples for label in sample.labels}),
        }
        for family in await gateway.families()
    }


async def describe(reply):
    body = await reply.read()
    headers = {name.lower(): value for name, value in reply.headers.items()}
    found = {
        "status": reply.status,
        "content_type": reply.content_type,
        "headers": sorted(name for name in headers if name not in _NO_PROMISE),
        **{name: headers[name].split(", ") for name in _LISTS if name in headers},
    }
    if body and reply.content_type == "application/json":
        document = json.loads(body)
        found["fields"] = sorted(set(fields_of(document)))
        if not reply.ok:
            found["error"] = {key: value for key, value in document["error"].items() if key != "message"}
    return found


def fields_of(value, path=""):
    """Yields the path of every member, and once more with its type if it is a scalar other than null."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from fields_of(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields_of(item, f"{path}[]")
    elif value is not None:
        kinds = {str: "string", bool: "boolean", int: "number", float: "number"}
        yield f"{path}: {kinds[type(value)]}"
