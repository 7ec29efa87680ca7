"""Lets the workers poll a back end once for all of them.

A worker that is due claims the page on the bus, where the first claim wins. The winner fetches the page and
publishes it, which restarts the others' waits. So nobody leads, and the work survives any worker's death.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

import orjson

from llmproxy.protocol.engine_metrics import essential_lines
from llmproxy.protocol.failure import Failure
from llmproxy.state.bus import Message, Topic
from llmproxy.state.machine import Machine
from llmproxy.upstream.fetch import Page

_PAGES = Topic("pages", is_batched=True)
# A claim lasts this much longer than its fetch may.
_CLAIM_SLACK = 0.5
_MAX_BODY = 2 * 2**20


class PageId(NamedTuple):
    url: str
    access: str  # Pools that differ in this may get different answers.
    target: str


class _Claim:
    def __init__(self, worker: str, ends_at: float) -> None:
        self.worker = worker
        self.ends_at = ends_at
        self.is_awaited = False
        self.page: Page | None = None
        self.ended = asyncio.Event()


class SharedPages:
    def __init__(self, machine: Machine, on_page: Callable[[PageId, Page], None]) -> None:
        """`on_page` is given the pages that another worker has fetched before we asked."""
        self._bus = machine.bus
        self._on_page = on_page
        self._claims: dict[PageId, _Claim] = {}
        self._subscription = self._bus.follow([_PAGES], self._receive)
        machine.group.on_leave.append(self._end_claims_of)

    def catch_up(self) -> None:
        self._bus.catch_up()

    async def get(self, page_id: PageId, timeout: float, fetch: Callable[[], Awaitable[Page]]) -> Page:
        await self._subscription.caught_up.wait()
        while True:
            self._send(page_id, "claim", monotonic() + timeout + _CLAIM_SLACK)
            self._bus.catch_up()
            claim = self._claims.get(page_id)
            if claim is None or claim.worker == self._bus.member or claim.ends_at <= monotonic():
                return await self._fetch_for_all(page_id, fetch)
            claim.is_awaited = True
            with suppress(TimeoutError):
                async with asyncio.timeout(claim.ends_at - monotonic()):
                    await claim.ended.wait()
            if claim.page:
                return claim.page

    async def _fetch_for_all(self, page_id: PageId, fetch: Callable[[], Awaitable[Page]]) -> Page:
        try:
            page = await fetch()
        except BaseException:
            self._send(page_id, "nothing")
            raise
        body = (page_id.target == "/metrics" and essential_lines(page.body)) or page.body
        # A lack of descriptors is this worker's alone.
        if page.failure is Failure.EXHAUSTED or len(body) > _MAX_BODY:
            self._send(page_id, "nothing")
        else:
            self._send(page_id, "page", page._asdict() | {"body": None}, body=body)
        return page

    def _send(self, page_id: PageId, kind: str, *details: object, body: bytes = b"") -> None:
        self._bus.send(_PAGES, b"%b\n%b" % (orjson.dumps((tuple(page_id), kind, *details)), body))

    def _receive(self, message: Message) -> None:
        if message.is_history:
            return
        head, _, body = message.data.partition(b"\n")
        names, kind, *details = orjson.loads(head)
        page_id = PageId(*names)
        claim = self._claims.get(page_id)
        if kind == "claim":
            if claim is None or claim.ends_at <= monotonic():
                self._claims[page_id] = _Claim(message.sender, details[0])
            return
        page = None
        if kind == "page":
            failure = details[0]["failure"]
            page = Page(**details[0])._replace(body=body, failure=failure and Failure(failure))
        if claim and (page or claim.worker == message.sender):
            self._end_claim(page_id, page)
        if page and message.sender != self._bus.member and not (claim and claim.is_awaited):
            self._on_page(page_id, page)

    def _end_claim(self, page_id: PageId, page: Page | None) -> None:
        claim = self._claims.pop(page_id)
        claim.page = page
        claim.ended.set()

    def _end_claims_of(self, worker: str) -> None:
        for page_id in [page_id for page_id, claim in self._claims.items() if claim.worker == worker]:
            self._end_claim(page_id, None)
