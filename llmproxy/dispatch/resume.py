"""Decides whether a cut stream goes on, and on which endpoint."""

from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import Config
from llmproxy.contract import Cut, Outcome
from llmproxy.dispatch.retries import Retries
from llmproxy.dispatch.routing import Destination
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.problems import report
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.resume.obstacles import IDS_ADVICE, NotResumable, Obstacle

# Another server may do what one refuses, as during a rolling upgrade.
_OF_ONE_SERVER = (
    Obstacle.UNSUPPORTED,
    Obstacle.MISMATCH,
    Obstacle.OTHER_WEIGHTS,
    Obstacle.NO_ENDPOINT,
    Obstacle.NEEDS_FLAG,
)
_MAX_REFUSALS = 3
_IDS_TOPIC = "resume"


class Resume:
    """Chooses the endpoints that continue one stream, from its first cut on."""

    def __init__(self, destination: Destination, ticket: Ticket, config: Config, first: Lease) -> None:
        self._destination = destination
        self._gate = destination.gate
        self._ticket = ticket
        self._config = config
        self._weights = self._weights_on(first.endpoint)
        self._retries = Retries(destination, ticket, config)
        self._cuts = 0
        self._refusals = 0

    async def next_lease(self, last: Lease, outcome: Outcome, cut: Cut) -> Lease | None:
        """Admits the attempt that follows this judged one, if any does."""
        try:
            if cut.refusal:
                self._after_refusal(last, cut.refusal, cut.has_progressed)
            elif cut.has_progressed:
                self._after_cut(last.endpoint)
            elif not self._retries.grant(last, outcome):
                raise NotResumable(
                    Obstacle.NO_ENDPOINT, f"no endpoint took the stream over: {outcome.detail}"
                )
            return await self._admit()
        except NotResumable as refusal:
            if not cut.lacks_only_closing:
                self._ticket.record.resumes += (str(refusal.obstacle),)
                self._ticket.record.resume_obstacle = refusal.detail
            refusal.__traceback__ = None  # The cut refers to it, and a cycle would wait for the collector.
            return None

    async def _admit(self) -> Lease:
        while True:
            try:
                lease = await self._gate.enter(self._ticket)
            except Refused as error:
                raise NotResumable(Obstacle.NO_ENDPOINT, error.message) from None
            if self._weights_on(lease.endpoint) == self._weights:
                return lease
            lease.turned_down()
            lease.release()
            self._after_refusal(lease, _other_weights(), has_progressed=False)

    def _after_refusal(self, lease: Lease, refusal: NotResumable, has_progressed: bool) -> None:
        if refusal.obstacle is Obstacle.NEEDS_FLAG:
            report(lease.pool, lease.endpoint, _IDS_TOPIC, IDS_ADVICE)
        self._refusals += 1
        self._ticket.avoid += (lease.endpoint,)
        may_go_on = refusal.obstacle in _OF_ONE_SERVER and self._refusals < _MAX_REFUSALS
        if has_progressed or not (may_go_on and self._gate.untried(self._ticket)):
            raise refusal

    def _after_cut(self, lost: Endpoint) -> None:
        """An endpoint that failed earlier is tried again only if no other is left."""
        self._cuts += 1
        if self._cuts > self._destination.settings.resume.attempts:
            raise NotResumable(Obstacle.ATTEMPTS, "it was cut more often than resume.attempts allows")
        ticket = self._ticket
        earlier, ticket.avoid = ticket.avoid, (lost,)
        others = self._gate.untried(ticket)
        if not others:
            raise NotResumable(Obstacle.NO_ENDPOINT, "no other endpoint serves the model")
        alike = [each for each in others if self._weights_on(each) == self._weights]
        if not alike:
            raise _other_weights()
        preferred = [each for each in alike if each not in earlier] or alike
        ticket.avoid += tuple(each for each in others if each not in preferred)
        ticket.request.is_underway = True
        self._retries = Retries(self._destination, ticket, self._config)

    def _weights_on(self, endpoint: Endpoint) -> str | None:
        """vLLM lists where it loaded a model from, which shows two checkpoints under one name."""
        listed = (endpoint.models or {}).get(self._ticket.request.model)
        return listed.root if listed else None


def _other_weights() -> NotResumable:
    return NotResumable(Obstacle.OTHER_WEIGHTS, "the other endpoints list another `root` for the model")
