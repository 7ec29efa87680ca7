"""Asks each of a pool's sources once."""

from collections.abc import AsyncIterator, Sequence

from llmproxy.app.doctor.findings import Finding, Level
from llmproxy.app.plan import PoolPlan
from llmproxy.discovery.contract import Discovery, DiscoveryFailure
from llmproxy.discovery.membership import Membership
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.registry import type_name
from llmproxy.waiting import move_on_after

_TIMEOUT = 10.0


class _Observed:
    """Passes on what a source yields, and remembers it."""

    def __init__(self, source: Discovery) -> None:
        self.source = source
        self.count: int | None = None
        self.failure = ""

    async def watch(self) -> AsyncIterator[Sequence[EndpointSpec] | DiscoveryFailure]:
        try:
            async for found in self.source.watch():
                if isinstance(found, DiscoveryFailure):
                    self.failure = found.reason
                else:
                    self.count = len(found)
                yield found
        except Exception as error:  # A plugin may raise anything, and its message may hold a secret.
            self.failure = f"it raised {type(error).__name__}; `llmproxy serve` logs the traceback"


async def check_discovery(
    pool: str, plan: PoolPlan, *, may_be_down: bool
) -> tuple[list[Finding], list[EndpointSpec]]:
    """Also gives the endpoints, merged and named as the gateway would."""
    specs: list[EndpointSpec] = []

    def take(merged: list[EndpointSpec]) -> None:
        specs[:] = merged

    sources = [_Observed(source) for source in plan.discovery]
    membership = Membership(pool, take, lambda: None)
    membership.set_sources(list(zip(plan.config.discovery, sources, strict=True)))
    async with move_on_after(_TIMEOUT):
        await membership.first_tried()
    await membership.close()
    may_fill = any(_takes_registrations(each) for each in sources)
    if_empty = Level.WARNING if specs or may_fill else Level.FAULT
    findings = []
    for each in sources:
        level, text = _judge(each, if_empty, may_be_down)
        findings.append(Finding(level, f"pool {pool}, discovery ({_name(each.source)})", text))
    return findings, specs


def _judge(source: _Observed, if_empty: Level, may_be_down: bool) -> tuple[Level, str]:
    if source.failure:
        return Level.FAULT, f"The look-up failed: {source.failure.rstrip('.')}."
    if source.count is None:
        return Level.FAULT, f"It gave no answer in {_TIMEOUT:g} s. Check that it can be reached from here."
    if source.count:
        return Level.OK, f"It gives {source.count} endpoint{'' if source.count == 1 else 's'}."
    if _takes_registrations(source):
        return Level.OK, "Servers register with a running gateway; `llmproxy status` shows them."
    if may_be_down:
        return Level.OK, "It gives no endpoints, as is right while the pool is scaled to zero."
    return if_empty, "It gives no endpoints. Start the servers, or correct the name, selector or list."


def _takes_registrations(source: _Observed) -> bool:
    return type_name(source.source) == "api"


def _name(source: Discovery) -> str:
    """A plugin's own description may hold a secret."""
    name = type_name(source)
    return name if ":" in name else str(source)
