"""Stores a response before its client sees its end, and makes the reply say what the gateway did."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from llmproxy.contract import Outcome
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.replies.facts import Event, Json, Kind
from llmproxy.protocol.turns import (
    Turn,
    Wishes,
    as_stored,
    edit_event,
    edit_response,
    read_input,
    read_output,
    response_in,
)
from llmproxy.relay.held_body import HeldBody
from llmproxy.relay.intake import Body
from llmproxy.relay.parser_pool import is_costly
from llmproxy.relay.resources import Resources
from llmproxy.relay.sink import Head, Sink

_GOOD_ENDINGS = ("response.completed", "response.incomplete")
# A resumed stream's events come unparsed, and several at a time.
_SPLICED_ENDING = re.compile(rb"^event: response\.(?:completed|incomplete)$", re.MULTILINE)


class OpenTurn:
    """A request to create a response, whose engine knows of no previous one and stores nothing."""

    def __init__(self, resources: Resources, body: Body, wishes: Wishes) -> None:
        self.needs_body = wishes.stores  # The input is read from it at the end.
        self._resources = resources
        self._body = body
        self._echo: Json = {"previous_response_id": wishes.previous} if wishes.previous else {}
        self._held: _HeldEnd | None = None

    def sink(self, client: Sink) -> Sink:
        """Gives the sink for the next attempt at the whole reply."""
        self._held = _HeldEnd(client, self._echo)
        return self._held

    async def conclude(self, outcome: Outcome, model: str) -> None:
        """Passes on what the last attempt's sink has held."""
        held, parsers, key_name = self._held, self._resources.parsers, self._body.key_name
        if not (held and held.is_holding and outcome.is_whole):
            return
        ending = bytes(held.ending or held.body)
        # A reply that cannot be parsed is the client's to judge, and it does not claim to be stored.
        with suppress(Refused):
            is_kept = (
                self.needs_body and outcome.is_success and await self._keep(ending, held.is_event, model)
            )
            edit = edit_event if held.is_event else edit_response
            ending = await parsers.run(key_name, edit, ending, self._echo | {"store": is_kept})
        held.release(ending)

    async def _keep(self, ending: bytes, is_event: bool, model: str) -> bool:
        parsers, key_name = self._resources.parsers, self._body.key_name
        response = await parsers.run(key_name, response_in, ending) if is_event else ending
        given = await parsers.run(key_name, read_input, self._body.data)
        if (made := await parsers.run(key_name, read_output, response, given.digest)) is None:
            return False
        response = await parsers.run(key_name, as_stored, response, self._echo | {"store": True})
        return await self._resources.dispatcher.keep(key_name, Turn(made[0], model, given, made[1], response))


class _HeldEnd(HeldBody):
    """A sink that keeps back a response's whole body, or the event that ends its stream well."""

    def __init__(self, sink: Sink, echo: Json) -> None:
        super().__init__(sink)
        self.ending = bytearray()  # That of a stream.
        self._echo = echo
        self._trailer: list[Event] = []

    @property
    def is_holding(self) -> bool:
        return self._head is not None or bool(self.ending)

    @property
    def is_event(self) -> bool:
        return self._head is None

    def release(self, ending: bytes) -> None:
        if self._head:
            self._release_body(self._head, ending)
        else:
            self._sink.write_events([Event(Kind.CONTENT, ending), *self._trailer])

    def write_head(self, head: Head) -> None:
        self.ending.clear()
        super().write_head(head)

    def write_events(self, events: Sequence[Event]) -> None:
        if passing := [rest for event in events if (rest := self._take(event))]:
            self._sink.write_events(passing)

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        return None if self.ending else self._sink.chunk_writer()

    def _take(self, event: Event) -> Event | None:
        """Gives what may pass now."""
        kind, raw, data = event
        if self.ending:
            if kind is not Kind.KEEP_ALIVE:
                self._trailer = [event]  # Some proxies add a `[DONE]`.
            return None
        if data is None:
            if kind is not Kind.CONTENT or not (found := _SPLICED_ENDING.search(raw)):
                return event
            self.ending += raw[found.start() :]
            return Event(kind, raw[: found.start()]) if found.start() else None
        if kind is Kind.CONTENT and data.get("type") in _GOOD_ENDINGS:
            self.ending += raw
            return None
        if "response" in data and not is_costly(raw):
            # While a stream runs, nobody knows yet whether it will be stored.
            changes = self._echo | {"store": False if kind is Kind.FAILURE else None}
            with suppress(Refused):
                return event._replace(raw=edit_event(raw, changes))
        return event
