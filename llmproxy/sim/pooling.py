"""Routes that generate nothing: embeddings, scores and classes."""

import base64
import math
import struct
import time
import zlib

from aiohttp import web

from llmproxy.sim.bodies import Body, json_reply, positive, read_body, required
from llmproxy.sim.errors import ApiError
from llmproxy.sim.model import Model
from llmproxy.sim.prompts import plain_prompts
from llmproxy.sim.streaming import new_id
from llmproxy.sim.template import chat_prompt
from llmproxy.sim.tokens import count_tokens, readable

_DIMENSIONS = 64


class Pooling:
    def __init__(self, model: Model) -> None:
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/embeddings", self._embed),
            web.post("/pooling", self._pool),
            web.post("/classify", self._classify),
            *(web.post(f"{version}/score", self._score) for version in ("", "/v1")),
            *(web.post(f"{version}/rerank", self._rerank) for version in ("", "/v1", "/v2")),
        ]

    async def _prefill(self, body: Body, prompts: list[bytes], id_prefix: str) -> Body:
        """Takes the time that the prompts need, and gives the fields that all these replies share."""
        generations = [self._model.prepare(body, prompt, 0) for prompt in prompts]
        with self._model.running(*generations):
            for generation in generations:
                await generation.wait()
        if any(generation.aborted_before_first_token for generation in generations):
            raise ApiError(503, "The request was aborted.")
        tokens = sum(map(count_tokens, prompts))
        return {
            "id": new_id(id_prefix),
            "object": "list",
            "created": int(time.time()),
            "model": generations[0].model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }

    async def _embed(self, request: web.Request) -> web.Response:
        return await self._vectors(await read_body(request), "embedding", "embedding")

    async def _pool(self, request: web.Request) -> web.Response:
        return await self._vectors(await read_body(request), "pooling", "data")

    async def _vectors(self, body: Body, kind: str, key: str) -> web.Response:
        prompts = _inputs(body, "input")
        head = await self._prefill(body, prompts, "embd-")
        data = []
        for index, vector in enumerate(map(_vector, prompts)):
            packed = base64.b64encode(struct.pack(f"<{_DIMENSIONS}f", *vector)).decode()
            value = packed if body.get("encoding_format") == "base64" else vector
            data.append({"index": index, "object": kind, key: value})
        return json_reply({**head, "data": data})

    async def _classify(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        prompts = _inputs(body, "input")
        head = await self._prefill(body, prompts, "classify-")
        shares = [zlib.crc32(prompt) / 2**32 for prompt in prompts]
        data = [
            {"index": index, "label": f"LABEL_{round(share)}", "probs": [1 - share, share], "num_classes": 2}
            for index, share in enumerate(shares)
        ]
        return json_reply({**head, "data": data})

    async def _score(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        keys = ("queries", "documents") if "queries" in body else ("text_1", "text_2")
        queries, documents = (plain_prompts(body, key) for key in keys)
        if len(queries) not in (1, len(documents)):
            raise ApiError(400, "Input lengths must be either 1:1, 1:N or N:N.", keys[0])
        pairs = [(queries[index % len(queries)], document) for index, document in enumerate(documents)]
        head = await self._prefill(body, [query + document for query, document in pairs], "score-")
        data = [{"index": n, "object": "score", "score": _similarity(*pair)} for n, pair in enumerate(pairs)]
        return json_reply({**head, "data": data})

    async def _rerank(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        query = required(body, "query", str).encode()
        documents = plain_prompts(body, "documents")
        head = await self._prefill(body, [query + document for document in documents], "rerank-")
        scores = [_similarity(query, document) for document in documents]
        best = sorted(range(len(scores)), key=lambda n: -scores[n])
        results = [
            {
                "index": n,
                "document": {"text": readable(documents[n])},
                "relevance_score": scores[n],
            }
            for n in best[: positive(body, "top_n") if body.get("top_n") else None]
        ]
        return json_reply({**head, "results": results})


def _inputs(body: Body, key: str) -> list[bytes]:
    return [chat_prompt(body)] if "messages" in body else plain_prompts(body, key)


def _vector(prompt: bytes) -> list[float]:
    """Gives a bag of hashed words as a unit vector, so that texts which share words are near each other."""
    counts = [0] * _DIMENSIONS
    for word in prompt.lower().split() or [b""]:
        counts[zlib.crc32(word) % _DIMENSIONS] += 1
    length = math.hypot(*counts)
    return [count / length for count in counts]


def _similarity(query: bytes, document: bytes) -> float:
    return sum(a * b for a, b in zip(_vector(query), _vector(document), strict=True))
