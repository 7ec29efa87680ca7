"""What all of a relay's requests share, and a reload leaves in place."""

import asyncio
from collections import Counter

from llmproxy.clock import RunningClock
from llmproxy.contract import PoolSettings, Progress, Settings, ToDispatcher
from llmproxy.protocol.replies.last_token import TokenTexts
from llmproxy.relay.fair_semaphore import FairSemaphore
from llmproxy.relay.headers import NOT_RETURNED, OF_OUR_ACCOUNT
from llmproxy.relay.intake import Intake
from llmproxy.relay.pacing import Pacer
from llmproxy.relay.parser_pool import ParserPool
from llmproxy.relay.resume.buffers import ResumeBuffers
from llmproxy.relay.watchdog import Watchdog
from llmproxy.tasks import Tasks
from llmproxy.upstream.connector import Connector

_LOOKUPS = 8


class Upstream:
    """A pool as a relay knows it: how to reach its endpoints, and what may come back from them."""

    def __init__(self, settings: PoolSettings, connector: Connector, not_returned: frozenset[bytes]) -> None:
        self.settings = settings
        self.connector = connector
        self.not_returned = not_returned | OF_OUR_ACCOUNT if settings.is_external else not_returned
        connector.configure(settings.api_key, settings.authorities, settings.timeouts.connect)


class Resources:
    settings: Settings  # The dispatcher gives them before the first connection comes.
    dispatcher: ToDispatcher  # The relay's owner sets this, since each end of the contract needs the other.

    def __init__(self, clock: RunningClock) -> None:
        self.clock = clock
        self.parsers = ParserPool()
        self.watchdog = Watchdog(clock)
        self.pacer = Pacer()
        self.intake = Intake(self.watchdog)
        self.resume_buffers = ResumeBuffers(self.intake, self.parsers)
        # A stored history is counted only once it is in a body, so few are fetched at a time.
        self.lookups = FairSemaphore(_LOOKUPS)
        self.transfers = Counter[str]()  # The uploads and downloads of files, by the key's name.
        self.upstreams: dict[str, Upstream] = {}  # By the pool's name.
        self.token_texts = TokenTexts()
        self.tasks = Tasks()
        self.tasks.keep_running(self.watchdog.run)
        self.tasks.keep_running(self.pacer.run)
        self._pool_names: set[str] = set()
        self._progress: list[Progress] = []

    def configure(self, settings: Settings) -> None:
        """A pool that was removed stays until the next change, for orders that are still on their way."""
        self.settings = settings
        self.intake.configure(settings)
        earlier = self.upstreams
        self.upstreams = {name: earlier[name] for name in self._pool_names}
        self._pool_names = set(settings.pools)
        for name, pool in settings.pools.items():
            connector = earlier[name].connector if name in earlier else Connector()
            self.upstreams[name] = Upstream(pool, connector, NOT_RETURNED | settings.own_headers)

    def report_progress(self, progress: Progress) -> None:
        """That of all attempts goes to the dispatcher in one message."""
        if not self._progress:
            asyncio.get_running_loop().call_soon(self._send_progress)
        self._progress.append(progress)

    def _send_progress(self) -> None:
        attempts, self._progress = self._progress, []
        self.dispatcher.progress(attempts)

    async def close(self) -> None:
        await self.tasks.close()
        self.parsers.close()
        for upstream in self.upstreams.values():
            upstream.connector.close()
