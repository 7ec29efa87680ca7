"""Applies what the other processes publish of their load, their sessions and their prompts."""

import logging
from collections.abc import Callable

from llmproxy.state import wire
from llmproxy.state.bus import Bus, Message, Subscription, is_echo
from llmproxy.state.peers import Peers
from llmproxy.state.sessions import Sessions
from llmproxy.state.store import FORMAT
from llmproxy.state.topics import EVENTS, LOAD

log = logging.getLogger(__name__)


class Subscriber:
    def __init__(self, bus: Bus, sessions: Sessions, peers: Peers) -> None:
        self._bus = bus
        self._sessions = sessions
        self._peers = peers
        self.unreadable = 0  # messages that were ignored

    def follow(self, on_gap: Callable[[], None]) -> Subscription:
        """`on_gap` is called when events may have been dropped before we read them."""
        return self._bus.follow((EVENTS, LOAD), self._receive, on_gap)

    def _receive(self, message: Message) -> None:
        if is_echo(self._bus, message):
            return
        try:
            if message.topic is LOAD:
                self._apply_load(message)
            else:
                self._apply_events(message)
        except ValueError:
            if not self.unreadable:
                log.warning("The store holds messages that are not of format %d; they are ignored", FORMAT)
            self.unreadable += 1

    def _apply_load(self, message: Message) -> None:
        if self._bus.is_local:
            rows, at, leaving = wire.read_workers_load(message.data)
        else:
            report = wire.read_load(message.data)
            rows, at, leaving = report.load, report.at, report.leaving
        if leaving:
            self._peers.forget(message.sender)
        else:
            self._peers.record_load(message.sender, rows, self._bus.to_local_time(at))

    def _apply_events(self, message: Message) -> None:
        read = wire.read_workers_events if self._bus.is_local else wire.read_events
        entries, prefix_events = read(message.data, self._bus)
        for entry in entries:
            self._sessions.merge(entry)
        for event in prefix_events:
            self._peers.apply_prefix_event(event)
