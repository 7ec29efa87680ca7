"""Whether a request is split, and which prefill server its decode server is paired with.

This is a second pass of filter, score and pick. It never waits: the request already has its place on the
decode server, which computes the prompt itself when no prefill server can. SGLang's cannot, so there every
request is split or refused.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from llmproxy.admission.candidates import accepting_new_work, with_room, with_slow_start
from llmproxy.admission.links import Links
from llmproxy.admission.ranks import engines_for
from llmproxy.config.schema import Split
from llmproxy.fleet.access import without_set_aside
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.roles import prefills
from llmproxy.fleet.topology import LEVELS, Place
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.split.terms import OF_EVERY_CONNECTOR
from llmproxy.scheduling.contracts import Filter
from llmproxy.scheduling.filters.nearest import Nearest
from llmproxy.scheduling.request import Request
from llmproxy.scheduling.scheduler import Decision, Scheduler, WeightedScorer
from llmproxy.telemetry.records import AttemptRecord, SplitRecord, SplitResult


class NotSplit(Exception):
    """No prefill server will compute the prompt."""

    def __init__(self, result: SplitResult, reason: str) -> None:
        super().__init__(reason)
        self.result = result
        self.reason = reason


class Pairing:
    def __init__(
        self,
        config: Split,
        filters: Sequence[Filter],
        scorers: Sequence[WeightedScorer],
        on_pick: Sequence[Callable[[Request, Endpoint], None]],
        on_plugin_error: Callable[[object, Exception], None],
    ) -> None:
        self.config = config
        self.must_split = config.connector == "sglang"
        self.links = Links()
        self._nearest = Nearest()
        self._scheduler = Scheduler([self._nearest, *filters], scorers, on_plugin_error)
        self._on_pick = on_pick

    def check(self, decode: Lease, obstacle: str) -> None:
        """Raises `NotSplit` for a request that cannot be split, or would gain nothing by it."""
        uncached = decode.prompt_tokens - decode.cached_tokens
        if not obstacle and uncached < self.config.min_uncached <= decode.prompt_tokens:
            # It looks warm, but its prefix may be one that an earlier request's prefill has yet to bring.
            uncached = decode.prompt_tokens - decode.present_tokens
        self._check(obstacle, uncached)

    def _check(self, obstacle: str, uncached: int) -> None:
        if obstacle and (not self.must_split or obstacle in OF_EVERY_CONNECTOR):
            raise NotSplit(SplitResult.UNSUPPORTED, obstacle)
        if uncached < self.config.min_uncached and not self.must_split:
            reason = (
                f"The decode server lacks only about {uncached:,} tokens of the prompt, "
                f"and split.min_uncached is {self.config.min_uncached:,}."
            )
            raise NotSplit(SplitResult.SHORT, reason)

    def lease(
        self, request: Request, decode: Endpoint, avoid: Collection[Endpoint], record: SplitRecord
    ) -> Lease:
        """Counts the prefill's load on the server that it picks, or raises `NotSplit`."""
        prefill = _prefill_of(request, decode)
        endpoint = self._pick(prefill, decode, avoid, record)
        lease = Lease(request.pool, endpoint, prefill, prefill.now)
        record.prefills[-1].cached = lease.predicted_tokens
        for hook in self._on_pick:
            hook(prefill, endpoint)
        return lease

    def dry_run(self, request: Request, decode: Endpoint, obstacle: str) -> SplitRecord:
        """Gives what would be decided now, and sends and counts nothing."""
        record = SplitRecord(request.pool.name)
        try:
            self._check(obstacle, request.prompt_tokens - int(request.cached_tokens(decode)))
            endpoint = self._pick(_prefill_of(request, decode), decode, (), record)
            record.prefills[-1].cached = int(request.cached_tokens(endpoint))
        except NotSplit as whole:
            record.result = whole.result
            record.reason = whole.reason
        return record

    def _pick(
        self, prefill: Request, decode: Endpoint, avoid: Collection[Endpoint], record: SplitRecord
    ) -> Endpoint:
        if decode.server.state is not State.READY and not self.must_split:
            reason = "The decode server is not ready, so no prefill is spent on it."
            raise NotSplit(SplitResult.NO_ENDPOINT, reason)
        candidates = _candidates(prefill, decode.server, avoid, self.links)
        if prefill.pool.returning:
            candidates = self._with_slow_start(prefill, candidates)
        decision = Decision(candidates)
        record.prefills.append(AttemptRecord(decision))
        try:
            return self._scheduler.pick(prefill, decision)
        except Refused:
            raise NotSplit(
                SplitResult.NO_ENDPOINT, "A filter of split.scheduler refused the prefill."
            ) from None

    def _with_slow_start(self, prefill: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Only the nearest take part, so that a far server's trial draws no prefill away from them."""
        nearest = self._nearest.filter(prefill, candidates)
        passed_over = set(nearest) - set(with_slow_start(prefill, nearest, is_first_attempt=True))
        return [endpoint for endpoint in candidates if endpoint not in passed_over]


def _prefill_of(request: Request, decode: Endpoint) -> Request:
    """The prefill as the second pass sees it. Its end is seen at once, as a stream's first token is."""
    place = Place(*(decode.attributes.get(level, "") for level in LEVELS))
    return replace(
        request,
        stream=True,
        max_tokens=1,
        session_endpoint="",
        named_rank=None,  # A client's own rank is meant for the decode server.
        place=place if any(place) else None,
        now=request.pool.clock(),
        was_held=False,
        trail=[],
    )


def _candidates(
    prefill: Request, decode: Endpoint, avoid: Collection[Endpoint], links: Links
) -> Sequence[Endpoint]:
    """An ejected server is no last resort here, because the decode server is."""
    model = prefill.model
    ready = [
        server
        for server in prefill.pool.endpoints
        if prefills(server) and server.state is State.READY and server.serves(model)
        if server.name != decode.name and server not in avoid
    ]
    if not ready:
        raise NotSplit(SplitResult.NO_ENDPOINT, "No prefill server is ready for the model.")
    alike = [server for server in ready if _has_same_weights(server, decode, model)]
    if not alike:
        reason = "The prefill servers list another `root` for the model than the decode server does."
        raise NotSplit(SplitResult.NO_ENDPOINT, reason)
    reachable = [server for server in alike if not links.is_broken(server, decode, prefill.now)]
    if not reachable:
        reason = f"{decode.name} has lately failed to read blocks from every prefill server."
        raise NotSplit(SplitResult.NO_ENDPOINT, reason)
    free = with_room(prefill, reachable)
    if not free:
        raise NotSplit(SplitResult.NO_ENDPOINT, "Every prefill server is at max_in_flight.")
    useful = [server for server in free if not links.is_empty_handed(server, prefill.now)] or free
    return engines_for(prefill, accepting_new_work(without_set_aside(useful), prefill.now))


def _has_same_weights(one: Endpoint, other: Endpoint, model: str) -> bool:
    """vLLM lists where it loaded a model from. One checkpoint's cache is nonsense to another."""
    listings = ((endpoint.models or {}).get(model) for endpoint in (one, other))
    return len({listed.root for listed in listings if listed and listed.root}) <= 1
