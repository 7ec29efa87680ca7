"""OpenAI's transcriptions and translations."""

from aiohttp import web

from llmproxy.sim.bodies import json_reply
from llmproxy.sim.choices import ReplyOptions, TranscriptionReply
from llmproxy.sim.errors import ApiError
from llmproxy.sim.model import Model
from llmproxy.sim.streaming import stream
from llmproxy.sim.template import media_prompt

# A file is taken to be one channel of 16 bits at 16 kHz.
_AUDIO_BYTES_PER_SECOND = 32_000


class Audio:
    def __init__(self, model: Model) -> None:
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/audio/transcriptions", self._transcribe),
            web.post("/v1/audio/translations", self._transcribe),
        ]

    async def _transcribe(self, request: web.Request) -> web.StreamResponse:
        try:
            form = await request.post()
        except ValueError as error:
            raise ApiError(400, f"The form cannot be read: {error}", "body") from None
        upload = form.get("file")
        if not isinstance(upload, web.FileField):
            raise ApiError(400, "`file` is required, as a part of a multipart form.", "file")
        with upload.file as file:
            prompt = media_prompt(file.read(4096))
            size = file.seek(0, 2)
        generation = self._model.prepare({"model": form.get("model")}, prompt, None)
        with self._model.running(generation):
            if form.get("stream") in ("true", "True", "1"):
                reply = TranscriptionReply(generation, [prompt], ReplyOptions())
                return await stream(request, reply.events(self._model.settings.tokens_per_event))
            await generation.wait()
        if form.get("response_format") == "text":
            return web.Response(text=generation.text)
        usage = {"type": "duration", "seconds": -(-size // _AUDIO_BYTES_PER_SECOND)}
        return json_reply({"text": generation.text, "usage": usage})
