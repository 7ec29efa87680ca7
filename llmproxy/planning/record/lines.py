"""Writes the line of a request that has ended. `trace.Line` says what each member means."""

import logging
import random
from functools import lru_cache
from typing import Any

import orjson

from llmproxy.admission.ticket import Ticket
from llmproxy.fleet.pool import Pool
from llmproxy.planning.record.block_ids import BlockIds
from llmproxy.planning.trace import MAX_TOKENS, UNKNOWN
from llmproxy.protocol.routes import find_route
from llmproxy.telemetry.printable import printable

log = logging.getLogger(__name__)

_MAX_NAMES = 10_000  # Of each kind. All later ones share the next number.
_MAX_LIMIT = 2**31 - 1  # A client's `max_tokens` may be any number.


class _Numbers(dict[str, int]):
    """Numbers that stand for names. Only the gateway's log says which is which."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __missing__(self, name: str) -> int:
        number = len(self)
        if number < _MAX_NAMES:
            self[name] = number
            if name:
                log.info("In the recording, %s %d is %s", self._kind, number, printable(name))
        return number


class Lines:
    """The lines of one run. It goes on from an earlier run's last time and id, for other readers' sake."""

    def __init__(self, now: float, first_ms: float, first_id: int) -> None:
        self._began = now
        self._origin = now - first_ms / 1000
        self._run = random.SystemRandom().getrandbits(31)
        self._ids = BlockIds(first_id)
        self._keys, self._models = _Numbers("key"), _Numbers("model")
        self._pools, self._endpoints = _Numbers("pool"), _Numbers("endpoint")

    def of(self, tickets: list[Ticket]) -> bytes:
        fleets: dict[tuple[Pool, str], bytes] = {}  # What all lines of a model have in common just now.
        pieces: list[bytes] = []
        for ticket in tickets:
            request = ticket.request
            if request.computes and ticket.record.started >= self._began:
                place = request.pool, request.target
                if place not in fleets:
                    fleets[place] = b",%b\n" % orjson.dumps(self._fleet(*place))[1:]
                pieces += orjson.dumps(self._request(ticket))[:-1], fleets[place]
        return b"".join(pieces)

    def _request(self, ticket: Ticket) -> dict[str, Any]:
        request, record, lease = ticket.request, ticket.record, ticket.lease
        usage = record.metered
        is_counted = usage is not None and usage.prompt > 0 and not record.is_estimated
        prompt, output, cached = usage or (0, 0, None)
        prompt = min(prompt or request.prompt_tokens, MAX_TOKENS)
        is_named = not ticket.minted
        ids, shared, shared_id, conversation = self._ids.number(
            request.blocks, prompt, ticket.session_key, is_named
        )
        engine = lease.engine if lease else None
        metrics = engine.metrics if engine else None
        first_token = record.first_token
        # Seconds become milliseconds with one decimal, and `round` is slow at that.
        return {
            "timestamp": int((record.started - self._origin) * 1000),
            "input_length": prompt,
            "output_length": min(output or 1, MAX_TOKENS),
            "hash_ids": ids,
            "shared_length": shared,
            "shared_id": shared_id,
            "conversation": conversation,
            "has_session": is_named,
            "key": self._keys[request.key_name],
            "api": _api(request.path),
            "stream": request.stream,
            "criticality": request.criticality,
            "max_tokens": min(request.max_tokens, _MAX_LIMIT),
            "sequences": request.sequences,
            "status": record.status,
            "is_whole": record.status < 300 and not record.error,
            "is_estimated": not is_counted,
            "attempts": len(record.attempts),
            "cached_tokens": min(cached, prompt) if is_counted and cached is not None else UNKNOWN,
            "predicted_cached": min(int(record.predicted_cached), prompt),
            "queued_ms": record.queued * 10_000 // 1 / 10,
            "first_token_ms": float(UNKNOWN) if first_token is None else first_token * 10_000 // 1 / 10,
            "total_ms": (record.duration or 0.0) * 10_000 // 1 / 10,
            "endpoint": self._endpoints[engine.engine_name] if engine else UNKNOWN,
            "cache_size": (metrics.kv_tokens or 0) if metrics else 0,
            "next_id": self._ids.next_id,
        }

    def _fleet(self, pool: Pool, model: str) -> dict[str, Any]:
        config = pool.config
        return {
            "model": self._models[model],
            "pool": self._pools[pool.name],
            "servers": sum(len(endpoint.engines) for endpoint in pool.serving(model)),
            "scheduler": config.scheduler if isinstance(config.scheduler, str) else "custom",
            "holds": config.holds,
            "max_in_flight": config.max_in_flight or UNKNOWN,
            "run": self._run,
        }


@lru_cache(maxsize=64)
def _api(path: str) -> str:
    route = find_route(path)
    return route.api.value if route else "other"
