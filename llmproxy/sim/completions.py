"""OpenAI's chat completions and text completions."""

from aiohttp import web

from llmproxy.sim.bodies import Body, json_reply, optional, positive, read_body
from llmproxy.sim.choices import ChatReply, ChoicesReply, ReplyOptions, TextReply
from llmproxy.sim.errors import ApiError
from llmproxy.sim.hints import read_hints
from llmproxy.sim.model import Model
from llmproxy.sim.prompts import forwarded_prompt, plain_prompts, special_tokens
from llmproxy.sim.streaming import stream
from llmproxy.sim.template import chat_prompt

_MAX_CHOICES = 1024
_DEFAULT_TEXT_TOKENS = 16


class Completions:
    def __init__(self, model: Model) -> None:
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/chat/completions", self._chat), web.post("/v1/completions", self._text)]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        prompt = chat_prompt(body)
        if not body.get("echo"):
            prompt = forwarded_prompt(body, body["messages"], self._model.settings) or prompt
        return await self._complete(request, body, [prompt], _limit(body), ChatReply)

    async def _text(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        prompts = plain_prompts(body, "prompt", special_tokens(body, self._model.settings))
        return await self._complete(request, body, prompts, _limit(body) or _DEFAULT_TEXT_TOKENS, TextReply)

    async def _complete(
        self,
        request: web.Request,
        body: Body,
        prompts: list[bytes],
        limit: int | None,
        reply_type: type[ChoicesReply],
    ) -> web.StreamResponse:
        hints = read_hints(request, body)
        generation = self._model.prepare(body, b"".join(prompts), limit, hints)
        copies = positive(body, "n") or 1
        if len(prompts) * copies > _MAX_CHOICES:
            raise ApiError(400, f"A request can have at most {_MAX_CHOICES} choices.", "n")
        reply = reply_type(generation, [prompt for prompt in prompts for _ in range(copies)], _options(body))
        with self._model.running(generation):
            if body.get("stream"):
                return await stream(request, reply.events(self._model.settings.tokens_per_event))
            await generation.wait()
        return json_reply(reply.whole())


def _limit(body: Body) -> int | None:
    return positive(body, "max_completion_tokens") or positive(body, "max_tokens")


def _options(body: Body) -> ReplyOptions:
    stream_options = optional(body, "stream_options", dict) or {}
    if stream_options and not body.get("stream"):
        raise ApiError(400, "Stream options can only be defined when `stream=True`.", "stream_options")
    include_usage = bool(stream_options.get("include_usage"))
    return ReplyOptions(
        include_usage=include_usage,
        continuous_usage=include_usage and bool(stream_options.get("continuous_usage_stats")),
        return_token_ids=bool(optional(body, "return_token_ids", bool)),
    )
