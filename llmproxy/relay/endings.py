"""Holds back the end of a response from vLLM until it is known not to have been aborted."""

from collections.abc import Awaitable, Callable, Hashable, Sequence

import orjson

from llmproxy.contract import Send
from llmproxy.protocol.errors import Refused, error_event
from llmproxy.protocol.replies.document import Document, parse_object
from llmproxy.protocol.replies.facts import Event, Json, Kind, as_object
from llmproxy.protocol.replies.last_token import (
    ASK_FOR_TOKENS,
    EndingTerms,
    Generated,
    TokenTexts,
    take_messages,
    was_aborted,
)
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.responses import CLOSING, ResponsesReader
from llmproxy.protocol.rewrite import add_members, edit_members
from llmproxy.protocol.routes import Api, Route
from llmproxy.relay.held_body import HeldBody
from llmproxy.relay.sink import Sink
from llmproxy.upstream.fetch import Page

_MAX_HELD_EVENTS = 8  # An item closes with three.
_ABORTED = Refused(502, "upstream_aborted", "The engine aborted the request.")
_FAILED: Json = {"status": "failed", "error": {"code": "server_error", "message": _ABORTED.message}}

Ask = Callable[[str, bytes], Awaitable[Page]]  # It posts a body to a path of the attempt's server.


class _ServerGone(Exception):
    pass


class Endings:
    """Checks the endings of one request's attempts. `terms` is None if it retrieves a stored response."""

    def __init__(self, terms: EndingTerms | None, tokenizer: Hashable, token_texts: TokenTexts) -> None:
        self._terms = terms
        self._tokenizer = tokenizer
        self._token_texts = token_texts

    def asking_for_tokens(self, body: bytes) -> bytes:
        terms = self._terms
        if terms is None or terms.wants_messages or not terms.can_be_checked:
            return body
        return add_members(body, {ASK_FOR_TOKENS: True})

    async def conclude(self, held: "HeldEnding", reader: Reader, ask: Ask) -> None:
        """Passes on what was held, or tells the reader of the abort."""
        terms, is_event = self._terms, held.closing is not None
        original = held.closing.raw if held.closing else bytes(held.body)
        reply, generated = take_messages(original, is_event)
        response = as_object(held.closing.data.get("response")) if held.closing else _outline(reply)
        # A response that was not made in the background has been checked already when it is retrieved.
        is_in_doubt = response.get("status") == "completed" and (terms or response.get("background"))
        if not (generated and is_in_doubt and await self._was_aborted(generated, ask)):
            held.release(original if terms and terms.wants_messages else reply)
        elif terms:
            reader.aborted, reader.finished = True, False
        else:
            held.release(error_event(_ABORTED, Api.RESPONSES) if is_event else edit_members(reply, _FAILED))

    async def _was_aborted(self, generated: Generated, ask: Ask) -> bool:
        async def detokenize(tokens: list[int]) -> str | None:
            page = await ask("/detokenize", orjson.dumps({"tokens": tokens}))
            if page.failure or page.status >= 500:
                raise _ServerGone
            text = (parse_object(page.body) or {}).get("prompt")
            return text if type(text) is str else None

        try:
            last = await self._token_texts.text_of(self._tokenizer, generated.tokens[-1], detokenize)
            terms = self._terms or EndingTerms()
            return last is not None and await was_aborted(generated, last, terms, detokenize)
        except _ServerGone:
            # A server that stops is the commonest cause of an abort, and resuming a whole reply does no harm.
            return self._terms is not None


def endings_for(
    route: Route, terms: EndingTerms | None, send: Send, token_texts: TokenTexts
) -> Endings | None:
    if not (terms or route.stored_response):
        return None
    return Endings(terms, (send.pool, send.target.vllm_checkpoint), token_texts)


class HeldEnding(HeldBody):
    """A sink that keeps back a response's whole body, or the events that close its stream."""

    def __init__(self, sink: Sink, reader: Reader) -> None:
        super().__init__(sink)
        self.closing: Event | None = None
        self._reader = reader
        self._events: list[Event] = []
        self._trailer = b""
        if isinstance(reader, ResponsesReader):
            reader.doubts_completion = True

    @property
    def is_holding(self) -> bool:
        return self._head is not None or self.closing is not None

    def release(self, ending: bytes) -> None:
        """Passes on what was held, with this as the body or the closing event."""
        if self._head:
            self._release_body(self._head, ending)
        elif self.closing:
            self._pass_events(Event(Kind.CONTENT, ending, _outline(ending.partition(b"data:")[2])))
            if self._trailer:
                self._pass_events(Event(Kind.CONTENT, self._trailer))

    def write_body(self, piece: bytes) -> None:
        self._pass_events()
        super().write_body(piece)

    def write_events(self, events: Sequence[Event]) -> None:
        reader = self._reader
        for event in events:
            is_closing = event.data and event.data.get("type") in CLOSING
            if self.closing:
                self._trailer = event.raw  # Some proxies add a `[DONE]`.
            elif is_closing and not (reader.aborted or reader.error):
                self.closing = event
            elif event.kind is Kind.PRELUDE and reader.has_output and len(self._events) < _MAX_HELD_EVENTS:
                self._events.append(event)
            elif event.kind in (Kind.KEEP_ALIVE, Kind.FAILURE):
                self._sink.write_events([event])
            else:
                self._pass_events(event)

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        return None if self._events or self.closing else self._sink.chunk_writer()

    def _pass_events(self, *more: Event) -> None:
        events, self._events = [*self._events, *more], []
        if events:
            self._sink.write_events(events)


def _outline(text: bytes) -> Json:
    document = Document()
    document.feed(text)
    return document.value() or {}
