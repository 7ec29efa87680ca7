"""Follows the KV events of each of a pool's servers that lists its sources. No request ever waits for it."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import NamedTuple

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import report
from llmproxy.kv_events import advice
from llmproxy.kv_events.addresses import reachable
from llmproxy.kv_events.loop_share import LoopShare
from llmproxy.protocol.kv_events import Source, parse_sources
from llmproxy.tasks import Tasks
from llmproxy.upstream import descriptors
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.fetch import fetch
from llmproxy.waiting import Backoff

TOPIC = "kv events"
_TAGS_TOPIC = "kv event tags"
_FIRST_RETRY_DELAY = 0.2
_MAX_RETRY_DELAY = 15.0


class _Run(NamedTuple):
    """A server lists the same sources until it restarts, or until its ranks change."""

    restarts: int
    ranks: tuple[Endpoint, ...]


class Follower:
    def __init__(self, pool: Pool, connector: Connector) -> None:
        self._pool = pool
        self._connector = connector
        self._tasks = Tasks()
        self._share = LoopShare()
        self._followed: dict[Endpoint, tuple[_Run, asyncio.Task[None]]] = {}
        pool.on_members.append(self.stop_unwanted)

    def scraped(self, endpoint: Endpoint) -> None:
        """Only a scrape tells that a server is vLLM, and how many ranks it has."""
        is_vllm = endpoint.metrics is not None and endpoint.metrics.engine == "vllm"
        if endpoint.rank is not None or not (is_vllm and self._is_wanted(endpoint)):
            return
        is_ignored = any(engine.mirror and engine.mirror.is_ignored for engine in endpoint.engines)
        report(self._pool, endpoint, _TAGS_TOPIC, advice.IGNORED if is_ignored else None)
        run = _Run(endpoint.restarts, tuple(endpoint.ranks))
        if endpoint not in self._followed or self._followed[endpoint][0] != run:
            self._stop(endpoint)
            self._followed[endpoint] = run, self._tasks.keep_running(lambda: self._follow_server(endpoint))

    def stop_unwanted(self) -> None:
        for endpoint in [endpoint for endpoint in self._followed if not self._is_wanted(endpoint)]:
            self._stop(endpoint)

    async def close(self) -> None:
        self._followed.clear()
        await self._tasks.close()

    def _is_wanted(self, endpoint: Endpoint) -> bool:
        config = self._pool.config
        return config.kv_events and not config.external and self._pool.by_name.get(endpoint.name) is endpoint

    def _stop(self, endpoint: Endpoint) -> None:
        if endpoint in self._followed:
            self._followed.pop(endpoint)[1].cancel()
            report(self._pool, endpoint, TOPIC, None)
            report(self._pool, endpoint, _TAGS_TOPIC, None)

    async def _follow_server(self, endpoint: Endpoint) -> None:
        sources = await self._until_listed(endpoint)
        problems: dict[Endpoint, str | None] = {}

        def say(engine: Endpoint, problem: str | None) -> None:
            problems[engine] = problem
            report(self._pool, endpoint, TOPIC, next(filter(None, problems.values()), None))

        async with asyncio.TaskGroup() as group:
            for engine, source in sources.items():
                group.create_task(_follow_engine(engine, source, self._share, partial(say, engine)))

    async def _until_listed(self, endpoint: Endpoint) -> Mapping[Endpoint, Source]:
        backoff = Backoff(_FIRST_RETRY_DELAY, _MAX_RETRY_DELAY)
        while (sources := await list_sources(endpoint, self._connector)) is None:
            await backoff.sleep()
        return sources


async def list_sources(endpoint: Endpoint, connector: Connector) -> Mapping[Endpoint, Source] | None:
    """Gives the source of each of the server's engines that has one, or None if the server did not answer."""
    page = await fetch(connector, endpoint.spec, "/kv_event_sources", endpoint.config.monitor.timeout)
    if page.failure or page.status == 429 or (page.status >= 500 and page.status != 501):
        return None
    sources = parse_sources(page.body) if page.status == 200 else {}
    if not endpoint.ranks:
        # Several sources behind one set of gauges cannot be told apart.
        return {endpoint: next(iter(sources.values()))} if len(sources) == 1 else {}
    labels = endpoint.metrics.ranks if endpoint.metrics else range(len(endpoint.ranks))
    return {
        rank: sources[label] for rank, label in zip(endpoint.ranks, labels, strict=False) if label in sources
    }


async def check_source(engine: Endpoint, source: Source) -> str | None:
    """Connects once, and gives the problem if there is one. It takes a few seconds at most."""
    problems = asyncio.Queue[str | None]()
    following = asyncio.create_task(_follow_engine(engine, source, LoopShare(), problems.put_nowait))
    try:
        return await problems.get()
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)


async def _follow_engine(
    engine: Endpoint, source: Source, share: LoopShare, say: Callable[[str | None], None]
) -> None:
    try:
        from llmproxy.kv_events.feed import Feed, NoTags
    except ImportError:
        say(advice.NO_EXTRA)
        return
    address = reachable(source.address, engine.spec)
    if address is None:
        say(advice.unreachable(source.address, "that address works only on its own machine"))
        return
    replay_address = reachable(source.replay_address or "", engine.spec)
    feed = Feed(engine, address, replay_address, share)
    backoff = Backoff(_FIRST_RETRY_DELAY, _MAX_RETRY_DELAY)
    while True:
        # A subscription holds four descriptors for good, and a large fleet's would leave none for clients.
        await descriptors.until_room(descriptors.Use.OPTIONAL, "some engines' KV events are not followed")
        started = monotonic()
        try:
            await feed.run(on_connect=lambda: say(None))
        except OSError as error:
            say(advice.unreachable(address, str(error)))
        except ValueError:
            say(advice.UNREADABLE)
        except NoTags:
            say(advice.NO_TAGS)
            return
        if monotonic() - started > _MAX_RETRY_DELAY:
            backoff.reset()
        await backoff.sleep()
