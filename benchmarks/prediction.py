"""Compares the cached tokens that the gateway predicts with those that a real vLLM server reports.

Conversations go through the gateway, while a second client sends its prompts straight to the server. Start
the server with a small cache, --enable-prompt-tokens-details and --kv-events-config.
"""

import argparse
import json
import pydoc_data.topics
import random
import statistics
import sys
from typing import Any

import aiohttp

from benchmarks.processes import HOST, BenchmarkError, Testbed, above_zero, progress, run_benchmark, url_of
from benchmarks.report import table

# Python's own reference is at hand everywhere, and mixes prose with code.
_WORDS = " ".join(pydoc_data.topics.topics.values()).split()
_CONVERSATIONS = 4
_TURNS = 5
_REPLY_TOKENS = 24
_OUTSIDE_CHANCE = 0.3
_TOLERANCE = 0.1

Messages = list[dict[str, str]]


def _text(draw: random.Random, fewest_words: int, most_words: int) -> str:
    start = draw.randrange(len(_WORDS) - most_words)
    return " ".join(_WORDS[start : start + draw.randint(fewest_words, most_words)])


async def _chat(http: aiohttp.ClientSession, url: str, model: str, messages: Messages) -> tuple[Any, str]:
    """Gives the reply and the request's id."""
    body = {"model": model, "messages": messages, "max_tokens": _REPLY_TOKENS, "temperature": 0}
    async with http.post(f"{url}/v1/chat/completions", json=body) as reply:
        if reply.status != 200:
            raise BenchmarkError(f"{url} answered {reply.status}: {await reply.text()}")
        return await reply.json(), reply.headers.get("X-Request-Id", "")


async def _get(http: aiohttp.ClientSession, url: str) -> Any:
    async with http.get(url) as reply:
        return await reply.json()


async def _start_gateway(
    bed: Testbed, http: aiohttp.ClientSession, backend: str, with_events: bool
) -> tuple[str, str]:
    port, admin_port = bed.port(), bed.port()
    pool = {"discovery": [{"type": "static", "endpoints": [backend]}], "kv_events": with_events}
    config = {
        "listen": f"{HOST}:{port}",
        "admin": {"listen": f"{HOST}:{admin_port}"},
        "pools": {"default": pool},
    }
    path = bed.folder() / "llmproxy.yaml"
    path.write_text(json.dumps(config))
    gateway = bed.start("the gateway", sys.executable, "-m", "llmproxy", "serve", "--config", path)

    async def is_ready() -> bool:
        endpoints = (await _get(http, f"{url_of(admin_port)}/api/endpoints"))["endpoints"]
        wanted = ("ready", "events" if with_events else "estimate")
        return [(each["state"], each["cache_source"]) for each in endpoints] == [wanted]

    await gateway.until(is_ready)
    return url_of(port), url_of(admin_port)


async def _errors(http: aiohttp.ClientSession, args: argparse.Namespace, with_events: bool) -> list[float]:
    """Gives each request's error, as a share of its prompt."""
    draw = random.Random(args.seed)
    model = (await _get(http, f"{args.backend}/v1/models"))["data"][0]["id"]
    # Each run has a system prompt of its own, so that it finds nothing of an earlier run in the cache.
    system = {"role": "system", "content": f"Run {random.randrange(10**9):09}. {_text(draw, 70, 70)}"}
    conversations: list[Messages] = [[system] for _ in range(_CONVERSATIONS)]
    errors = []
    with Testbed() as bed:
        url, admin_url = await _start_gateway(bed, http, args.backend, with_events)
        for _ in range(args.requests):
            if draw.random() < _OUTSIDE_CHANCE:
                prompt = f"{random.randrange(10**9):09} {_text(draw, 150, 400)}"
                await _chat(http, args.backend, model, [{"role": "user", "content": prompt}])
            messages = draw.choice(conversations)
            if len(messages) > 2 * _TURNS:
                del messages[1:]
            messages.append({"role": "user", "content": _text(draw, 20, 80)})
            reply, request_id = await _chat(http, url, model, messages)
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            predicted = (await _get(http, f"{admin_url}/api/decisions/{request_id}"))[
                "predicted_cached_tokens"
            ]
            usage = reply["usage"]
            reported = usage["prompt_tokens_details"]["cached_tokens"]
            progress(f"predicted {predicted}, reported {reported}, of {usage['prompt_tokens']}")
            errors.append(abs(predicted - reported) / usage["prompt_tokens"])
    return errors


async def main(args: argparse.Namespace) -> int:
    rows = []
    async with aiohttp.ClientSession() as http:
        for with_events in (True, False):
            errors = await _errors(http, args, with_events)
            within = sum(error <= _TOLERANCE for error in errors)
            source = "KV events" if with_events else "Estimate"
            rows.append(
                [source, f"{within} of {len(errors)}", f"{statistics.mean(errors):.1%}", f"{max(errors):.0%}"]
            )
    print(table(["Cache view", "Within 10% of the prompt", "Mean error", "Worst"], rows), end="")
    return 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("backend", help="the URL of a vLLM server of your own, without /v1")
    parser.add_argument("--requests", type=above_zero(int), default=100, help="(default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="(default: %(default)s)")
    return parser.parse_args()


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
