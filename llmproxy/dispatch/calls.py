"""The dispatcher's end of the contract with one relay."""

import logging
from collections.abc import Mapping

from llmproxy.contract import (
    Arrival,
    Lookup,
    Order,
    Page,
    PrefillReport,
    Progress,
    Refuse,
    Report,
    RequestLine,
    Result,
    ToRelay,
)
from llmproxy.dispatch.call import Call
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.dispatch.pages import give_page
from llmproxy.dispatch.stored import StoredResponses
from llmproxy.protocol.batch_calls import BatchAnswer, BatchQuestion
from llmproxy.protocol.errors import Refused, internal_error
from llmproxy.protocol.ids import new_id, session_id
from llmproxy.protocol.routes import find_route
from llmproxy.protocol.turns import History, Turn
from llmproxy.telemetry.records import RequestRecord

log = logging.getLogger(__name__)

_WORKER_LOST = Result(502, "worker_lost", "The worker that relayed the request has ended.")


class Calls:
    """The requests that one relay has open. A note about any other is late, and is dropped."""

    def __init__(self, dispatcher: Dispatcher, relay: ToRelay) -> None:
        self._dispatcher = dispatcher
        self._services = dispatcher.services
        self._relay = relay
        self._stored = StoredResponses(dispatcher)
        self._records: dict[int, RequestRecord] = {}
        self._calls: dict[int, Call] = {}  # A request has one once its model is known.
        self._services.recorder.open_by_relay[relay] = self._records
        dispatcher.add_relay(relay)

    def disconnect(self) -> None:
        """Releases all that the relay held, once no decision is under way for it."""
        self._dispatcher.remove_relay(self._relay)
        del self._services.recorder.open_by_relay[self._relay]
        for number in list(self._records):
            try:
                if call := self._calls.get(number):
                    call.relay_lost()
                self.close(number, None, _WORKER_LOST)
            except Exception:  # One request's fault must not keep the others' places taken.
                log.exception("Closing a request of a lost worker failed")

    async def open(self, arrival: Arrival) -> Order:
        record = self._records[arrival.number] = _new_record(arrival.line)
        self._services.recorder.recent.add(record)
        try:
            call = self._calls[arrival.number] = await self._resolve(arrival, record)
            return await call.start()
        except Exception as error:
            return self._refusal(arrival.number, error)

    async def next(self, number: int, report: Report) -> Order:
        try:
            return await self._calls[number].next(report)
        except Exception as error:
            return self._refusal(number, error)

    def close(self, number: int, report: Report | None, result: Result) -> None:
        if (record := self._records.pop(number, None)) is None:
            return
        try:
            if call := self._calls.pop(number, None):
                call.close(report, result)
        finally:
            self._record(record, result)
        if self._services.on_close and call:
            self._services.on_close(call.ticket)

    def first_token(self, number: int, at: float) -> None:
        if call := self._calls.get(number):
            call.first_token(at)

    def stored(self, number: int, response_id: str) -> None:
        if call := self._calls.get(number):
            call.stored(response_id)

    def resumed(self, number: int) -> None:
        if call := self._calls.get(number):
            call.resumed()

    def prefilled(self, number: int, report: PrefillReport) -> None:
        if call := self._calls.get(number):
            call.prefilled(report)

    def prompt_counted(self, count: int, status: int, tokens: int) -> None:
        self._services.calibration.take(count, status, tokens)

    def progress(self, attempts: list[Progress]) -> None:
        for progress in attempts:
            if call := self._calls.get(progress.number):
                call.progress(progress)

    async def page(self, path: str, headers: Mapping[str, str]) -> Page | Refuse:
        try:
            return await give_page(self._dispatcher, path, headers)
        except Exception as error:
            return self._refusal(0, error)

    async def look_up(self, headers: Mapping[str, str], lookup: Lookup) -> History | bytes | Refuse | None:
        try:
            return await self._stored.look_up(headers, lookup)
        except Exception as error:
            return self._refusal(0, error)

    async def keep(self, key_name: str, turn: Turn) -> bool:
        try:
            return await self._stored.keep(key_name, turn)
        except Exception as error:
            if not isinstance(error, Refused):
                log.exception("Storing a response failed")
            return False

    async def batches(self, headers: Mapping[str, str], question: BatchQuestion) -> BatchAnswer | Refuse:
        try:
            return await self._services.batches.answer(headers, question)
        except Exception as error:
            return self._refusal(0, error)

    def log(self, line: RequestLine, key_name: str, result: Result) -> None:
        record = _new_record(line)
        record.key_name = key_name
        if find_route(line.path):
            self._services.recorder.recent.add(record)
        self._record(record, result)

    async def _resolve(self, arrival: Arrival, record: RequestRecord) -> Call:
        dispatcher, headers, facts = self._dispatcher, arrival.headers, arrival.facts
        if not dispatcher.ready.is_set():
            await dispatcher.ready.wait()
        # The relay has done this too, but a key may have been revoked since.
        key = dispatcher.keyring.authenticate(headers)
        key_name = record.key_name = key.name if key else ""
        record.requested_model, record.user = facts.model, facts.user
        resolver, route = dispatcher.resolver, find_route(arrival.path)
        assert route is not None
        given = session_id(headers, resolver.routing.config.sessions.header)
        if route.stored_response or facts.previous_response:
            await dispatcher.catch_up()  # Another worker may have just told us who owns the response.
        elif arrival.line.method == "GET" and not (facts.model or arrival.size):
            facts.model = resolver.implied_model(key)
        await resolver.prefetch(key_name, route, facts, given)
        session = given or new_id()
        ticket = resolver.resolve(record, route, headers, facts, key, session, not given)
        ticket.request.size = arrival.size
        return Call(self._services, resolver, self._relay, arrival, route, key, ticket, session)

    def _refusal(self, number: int, error: Exception) -> Refuse:
        """Even a fault of ours gets an answer, or the relay would wait for ever."""
        if not isinstance(error, Refused):
            log.error("Deciding about a request failed", exc_info=error)
            error = internal_error()
        error.__traceback__ = None  # It forms a cycle that would keep the call until the collector runs.
        call, message = self._calls.get(number), error.message
        if (
            error.code == "response_not_found"
            and not self._dispatcher.resolver.routing.config.responses.store
        ):
            message += " The gateway keeps responses itself if its operator sets `responses.store: true`."
        return Refuse(
            error.status, error.code, message, error.retry_after, call.reply_headers if call else ""
        )

    def _record(self, record: RequestRecord, result: Result) -> None:
        record.status = result.status
        record.error = result.error or record.error
        record.message = result.message
        self._services.recorder.ended(record)


def _new_record(line: RequestLine) -> RequestRecord:
    record = RequestRecord(line.id, line.method, line.path, line.started)
    record.client_address, record.inbound = line.client_address, line.inbound
    return record
