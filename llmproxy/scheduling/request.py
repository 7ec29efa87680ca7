"""A request as plugins see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llmproxy.config.schema import Criticality
from llmproxy.fleet.catalog import UNLISTED
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.topology import Place
from llmproxy.protocol.version import Version

_CLASSES = tuple(Criticality)
USUAL_OUTPUT = 512  # Clients set `max_tokens` far above what they get.
# The token count is an estimate, and erring toward the longer context costs little.
_CONTEXT_MARGIN = 1.25


@dataclass(slots=True, eq=False)
class Request:
    """The fields down to `session_endpoint`, `dry_run` and `cached_tokens` are public, to read."""

    pool: Pool
    model: str  # the name that the endpoints know, after aliases and targets
    path: str = "/v1/chat/completions"
    headers: Mapping[str, str] = field(default_factory=dict)  # in any letter case
    criticality: Criticality = Criticality.STANDARD
    stream: bool = False
    prompt_tokens: int = 1  # an estimate, at least 1
    max_tokens: int = 0  # 0 when the request sets no limit
    key_name: str = ""  # of the client's key, when keys are configured
    session_endpoint: str = ""  # the name of the endpoint that its session is bound to

    label: str = ""  # The model's name in metrics, from a bounded set.
    blocks: Sequence[int] = ()  # The prompt's, the last first.
    sequences: int = 1  # How many replies it asks for.
    place: Place | None = None  # Where it comes from.
    size: int = 0  # Of the body.
    pinned: str = ""  # The one endpoint that holds the stored response it refers to.
    version: str = ""  # The version of its adapter that its session has been using.
    is_fallback: bool = False  # Its model stands in for the one that was asked for.
    computes: bool = True
    can_pin_rank_since: Version | None = None  # From this vLLM on, its route obeys `X-data-parallel-rank`.
    named_rank: int | None = None  # The client sent that header itself. A value that is no rank reads as -1.
    session_rank: int | None = None  # The rank of `session_endpoint` that has its conversation.
    dry_run: bool = False
    now: float = 0.0
    weight: float = 1.0  # Its key's share of a fleet that is short.
    waited: float = 0.0  # The seconds that it has spent in pre-schedule and admission so far.
    is_underway: bool = False  # It was admitted once, and an attempt failed.
    is_background: bool = False  # It follows `criticality`, and is cheaper to read. `demote` sets both.
    has_rivals: bool = False  # The config has another key or criticality, whose requests could come.
    has_queued: bool = False  # Its `cost` was counted towards its key's share.
    was_held: bool = False
    is_parked: bool = False  # Its conversation has given up its place in the cache's working set.
    skips_cache_line: bool = False  # Its key is light, or it has waited long enough for room in a cache.
    # The filters that ran in the current decision, each with what it kept.
    trail: list[tuple[object, Sequence[Endpoint]]] = field(default_factory=list)

    @property
    def is_critical(self) -> bool:
        return self.criticality is Criticality.CRITICAL

    @property
    def target(self) -> str:
        """`model`, unless that is a name which the client made up and so may be any text."""
        return "" if self.label is UNLISTED else self.model

    @property
    def precedence(self) -> int:
        """Waiters with a lower number go first: by criticality, and then those that are underway."""
        return 2 * _CLASSES.index(self.criticality) + (not self.is_underway)

    @property
    def cost(self) -> int:
        """The tokens that it is expected to take."""
        output = min(self.max_tokens or USUAL_OUTPUT, USUAL_OUTPUT)
        return self.prompt_tokens + output * self.sequences

    @property
    def context_needed(self) -> float:
        return self.prompt_tokens * _CONTEXT_MARGIN + self.max_tokens

    def demote(self) -> None:
        self.criticality, self.is_background = Criticality.BACKGROUND, True

    def is_home(self, candidate: Endpoint) -> bool:
        """Whether the request's session is bound to the candidate."""
        if candidate.name != self.session_endpoint:
            return False
        return candidate.rank is None or self.session_rank in (None, candidate.rank)

    def cached_tokens(self, endpoint: Endpoint) -> float:
        """How many of the prompt's tokens the endpoint is likely to have cached."""
        return min(self.pool.cache.cached_tokens(endpoint, self.blocks), self.prompt_tokens - 1)
