"""The tokenizer's routes."""

from aiohttp import web

from llmproxy.sim.bodies import json_reply, read_body
from llmproxy.sim.model import Model
from llmproxy.sim.prompts import plain_prompts, special_tokens
from llmproxy.sim.template import chat_prompt
from llmproxy.sim.tokens import BOS, STOP, readable, token_ids


class Tokenization:
    def __init__(self, model: Model) -> None:
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        routes = [web.post("/tokenize", self._tokenize), web.post("/detokenize", self._detokenize)]
        if self._model.settings.enable_tokenizer_info_endpoint:
            routes.append(web.get("/tokenizer_info", self._describe))
        return routes

    async def _describe(self, request: web.Request) -> web.Response:
        tokens = {"bos_token": BOS.decode(), "eos_token": STOP.decode(), "pad_token": STOP.decode()}
        return json_reply({"tokenizer_class": "SimulatedTokenizer", **tokens})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        self._model.resolve(body)
        settings = self._model.settings
        if "messages" in body:
            prompt = chat_prompt(body)
        else:
            prompt = b"".join(plain_prompts(body, "prompt", special_tokens(body, settings)))
        ids = token_ids(prompt)
        return json_reply(
            {"count": len(ids), "max_model_len": settings.context_tokens, "tokens": ids, "token_strs": None}
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        self._model.resolve(body)
        return json_reply({"prompt": readable(b"".join(plain_prompts(body, "tokens")))})
