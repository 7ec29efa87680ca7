"""What a source of endpoints promises."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from llmproxy.protocol.endpoint_spec import EndpointSpec


@dataclass(frozen=True)
class DiscoveryFailure:
    """A look-up gave no answer. The last good set stays, and the reason is counted and logged."""

    reason: str


class Discovery(Protocol):
    def watch(self) -> AsyncIterator[Sequence[EndpointSpec] | DiscoveryFailure]:
        """Yields the full set, or a failure, as soon as it was first tried, and then on every change.

        It yields the set again after a failure, changed or not, to show that it has recovered.
        The constructor starts nothing; the iterator is cancelled to stop it.
        """
        ...
