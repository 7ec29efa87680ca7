"""Routes that describe or manage the server."""

from aiohttp import web

from llmproxy.sim.bodies import Body, json_reply, optional, read_body, required
from llmproxy.sim.errors import ApiError
from llmproxy.sim.metrics import MetricsPage
from llmproxy.sim.model import Model

_VERSION = "0.36.0+simulated"
_MAX_ADAPTERS = 1024


class Control:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._page = MetricsPage(model)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/ping", self._health),
            web.get("/health_generate", self._health_generate),
            web.get("/version", self._version),
            web.get("/load", self._load),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._models),
            web.post("/v1/load_lora_adapter", self._load_adapter),
            web.post("/v1/unload_lora_adapter", self._unload_adapter),
            web.post("/reset_prefix_cache", self._reset_cache),
            web.post("/abort_requests", self._abort),
            web.post("/sleep", self._sleep),
            web.post("/wake_up", self._wake),
            web.get("/is_sleeping", self._is_sleeping),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        # As in vLLM, a sleeping engine is healthy.
        return web.Response(status=503 if self._model.stopping else 200)

    async def _health_generate(self, request: web.Request) -> web.Response:
        if self._model.stopping:
            cause: Body = {"reason": "engine_dead"}
        elif self._model.sleep_level:
            ranks = [rank.index for rank in self._model.ranks]
            message = f"Engine is sleeping or paused (engine ranks: {ranks})"
            cause = {"reason": "sleeping", "message": message, "engine_ranks": ranks}
        else:
            return web.Response()
        return web.json_response({"status": "not_ready", **cause}, status=503)

    async def _version(self, request: web.Request) -> web.Response:
        return json_reply({"version": _VERSION})

    async def _load(self, request: web.Request) -> web.Response:
        engines = [rank.engine for rank in self._model.ranks]
        return json_reply({"server_load": sum(len(each.running) + len(each.queued) for each in engines)})

    async def _reset_cache(self, request: web.Request) -> web.Response:
        results = [rank.engine.reset_cache() for rank in self._model.ranks]
        return json_reply({"success": all(results)})

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._page.render(), headers=headers)

    async def _models(self, request: web.Request) -> web.Response:
        base = self._model.settings.model
        cards = [self._card(base, base, None, self._model.settings.context_tokens)]
        cards += [self._card(name, path, base, None) for name, path in self._model.adapters.items()]
        return json_reply({"object": "list", "data": cards})

    def _card(self, name: str, root: str, parent: str | None, max_model_len: int | None) -> Body:
        return {
            "id": name,
            "object": "model",
            "created": int(self._model.started),
            "owned_by": "vllm",
            "root": root,
            "parent": parent,
            "max_model_len": max_model_len,
            "permission": [],
        }

    async def _load_adapter(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        name = required(body, "lora_name", str)
        path = required(body, "lora_path", str)
        is_taken = name in self._model.adapters and not optional(body, "load_inplace", bool)
        if is_taken or name == self._model.settings.model:
            raise ApiError(
                400, f"The lora adapter '{name}' has already been loaded.", kind="InvalidUserInput"
            )
        if len(self._model.adapters) >= _MAX_ADAPTERS:
            raise ApiError(400, f"At most {_MAX_ADAPTERS} adapters can be loaded.", "lora_name")
        self._model.adapters[name] = path
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        name = required(await read_body(request), "lora_name", str)
        if self._model.adapters.pop(name, None) is None:
            raise ApiError(404, f"The lora adapter '{name}' cannot be found.")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _abort(self, request: web.Request) -> web.Response:
        if (await read_body(request)).get("request_ids"):
            raise ApiError(400, "The simulator can only abort all requests.", "request_ids")
        return json_reply({"status": "aborted", "aborted": self._model.abort_all()})

    async def _sleep(self, request: web.Request) -> web.Response:
        level = request.query.get("level", "1")
        if level not in ("1", "2"):
            raise ApiError(400, "`level` must be 1 or 2.", "level")
        self._model.sleep(int(level))
        return json_reply({"status": "sleeping", "level": int(level)})

    async def _wake(self, request: web.Request) -> web.Response:
        self._model.wake()
        return json_reply({"status": "awake", "tags": None})

    async def _is_sleeping(self, request: web.Request) -> web.Response:
        return json_reply({"is_sleeping": bool(self._model.sleep_level)})
