"""OpenAI's chat completions, text completions and audio transcriptions."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web

from llmproxy.sim.bodies import (
    Body,
    chat_prompt,
    json_reply,
    media_prompt,
    optional,
    plain_prompts,
    positive,
    read_body,
)
from llmproxy.sim.errors import ApiError
from llmproxy.sim.model import Generation, Model
from llmproxy.sim.streaming import DONE, data_event, new_id, stream

_MAX_CHOICES = 1024
# 16 kHz, 16 bits, one channel.
_AUDIO_BYTES_PER_SECOND = 32_000


@dataclass(frozen=True)
class _Shape:
    id_prefix: str
    whole_object: str
    event_object: str
    is_chat: bool = True

    def choice(self, index: int, key: str, message: Body, finish_reason: str | None = None) -> Body:
        content = {key: message} if self.is_chat else {"text": message["content"]}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


_CHAT = _Shape("chatcmpl-", "chat.completion", "chat.completion.chunk")
_TEXT = _Shape("cmpl-", "text_completion", "text_completion", is_chat=False)
_AUDIO = _Shape("transcribe-", "transcription", "transcription.chunk")


class Completions:
    """All the choices of one request come from one generation, and so cost the time of one."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/completions", self._text),
            web.post("/v1/audio/transcriptions", self._transcribe),
            web.post("/v1/audio/translations", self._transcribe),
        ]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        return await self._complete(request, body, [chat_prompt(body)], _CHAT)

    async def _text(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        return await self._complete(request, body, plain_prompts(body, "prompt"), _TEXT)

    async def _complete(
        self, request: web.Request, body: Body, prompts: list[bytes], shape: _Shape
    ) -> web.StreamResponse:
        limit = positive(body, "max_completion_tokens") or positive(body, "max_tokens")
        generation = self._model.prepare(body, b"".join(prompts), limit)
        choices = len(prompts) * (positive(body, "n") or 1)
        if choices > _MAX_CHOICES:
            raise ApiError(400, f"A request can have at most {_MAX_CHOICES} choices.", "n")
        with_usage = bool((optional(body, "stream_options", dict) or {}).get("include_usage"))
        with self._model.running(generation):
            if body.get("stream"):
                return await stream(request, self._events(generation, shape, choices, with_usage))
            await generation.wait()
        message = {"role": "assistant", "content": generation.text}
        answers = [shape.choice(n, "message", message, generation.finish_reason) for n in range(choices)]
        head = _head(generation, shape.id_prefix, shape.whole_object)
        return json_reply({**head, "choices": answers, "usage": _usage(generation, choices)})

    async def _events(
        self, generation: Generation, shape: _Shape, choices: int, with_usage: bool
    ) -> AsyncIterator[bytes]:
        head = _head(generation, shape.id_prefix, shape.event_object)

        def event(delta: Body, finish_reason: str | None = None) -> bytes:
            each = (shape.choice(n, "delta", delta, finish_reason) for n in range(choices))
            return b"".join(data_event({**head, "choices": [choice]}) for choice in each)

        opening = event({"role": "assistant", "content": ""}) if shape is _CHAT else b""
        async for text, last in generation.pieces(self._model.settings.tokens_per_event):
            yield opening + event({"content": text}, generation.finish_reason if last else None)
            opening = b""
        if with_usage:
            yield data_event({**head, "choices": [], "usage": _usage(generation, choices)})
        yield DONE

    async def _transcribe(self, request: web.Request) -> web.StreamResponse:
        try:
            form = await request.post()
        except ValueError as error:
            raise ApiError(400, f"The form cannot be read: {error}", "body") from None
        upload = form.get("file")
        if not isinstance(upload, web.FileField):
            raise ApiError(400, "`file` is required, as a part of a multipart form.", "file")
        with upload.file as file:
            sample, size = file.read(4096), file.seek(0, 2)
        generation = self._model.prepare({"model": form.get("model")}, media_prompt(sample), None)
        with self._model.running(generation):
            if form.get("stream") in ("true", "True", "1"):
                return await stream(request, self._events(generation, _AUDIO, 1, with_usage=False))
            await generation.wait()
        if form.get("response_format") == "text":
            return web.Response(text=generation.text)
        usage = {"type": "duration", "seconds": -(-size // _AUDIO_BYTES_PER_SECOND)}
        return json_reply({"text": generation.text, "usage": usage})


def _head(generation: Generation, id_prefix: str, kind: str) -> Body:
    return {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": generation.model}


def _usage(generation: Generation, choices: int) -> Body:
    sequence = generation.sequence
    return {
        "prompt_tokens": sequence.prompt_tokens,
        "total_tokens": sequence.prompt_tokens + sequence.output_tokens * choices,
        "completion_tokens": sequence.output_tokens * choices,
        "prompt_tokens_details": {"cached_tokens": sequence.cached_tokens},
    }
