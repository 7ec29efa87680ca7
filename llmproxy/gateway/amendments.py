"""The changes to a request's body that `metering.exact` and `auth.separate_caches` call for."""

from collections.abc import Callable, Sequence
from hashlib import sha256

from llmproxy.config.schema import ClientKey, Config
from llmproxy.gateway.sink import Feed, Head, Sink
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.prompt_content import encode_text
from llmproxy.protocol.replies.facts import Event, Json, as_object
from llmproxy.protocol.replies.stream import parse_event
from llmproxy.protocol.routes import Api, Route


class Amendments:
    """One request's. They are meant for our own engines, so an external pool gets what the client wrote."""

    def __init__(self, members: dict[str, object], facts: BodyFacts) -> None:
        self._members = members
        self._facts = facts
        self._are_in_body = False

    def changes_for(self, is_external: bool) -> dict[str, object]:
        """Gives the members to set, or to remove with None, before the body goes to its next pool."""
        were_in_body, self._are_in_body = self._are_in_body, not is_external
        if were_in_body == self._are_in_body:
            return {}
        if self._are_in_body:
            return self._members
        written = {"stream_options": self._facts.stream_options, "cache_salt": self._facts.cache_salt}
        return {name: written[name] or None for name in self._members}

    def sink_for(self, client: Sink) -> Sink:
        return _WithoutUsage(client) if self._are_in_body and "stream_options" in self._members else client


def amendments_for(
    config: Config, route: Route, facts: BodyFacts, key: ClientKey | None
) -> Amendments | None:
    """By default there are none."""
    members: dict[str, object] = {}
    if config.metering.exact and lacks_usage(route, facts):
        options = {**(facts.stream_options or {}), "include_usage": True}
        options.pop("continuous_usage_stats", None)  # It would now put usage into every event.
        members["stream_options"] = options
    if (
        key
        and config.auth.separate_caches
        and route.computes
        and facts.is_json
        and route.api is not Api.AUDIO
    ):
        # Whatever salt a client sends, it stays within its own key's part of the cache.
        name = sha256(encode_text(key.name)).digest()
        members["cache_salt"] = sha256(name + encode_text(facts.cache_salt)).hexdigest()
    return Amendments(members, facts) if members else None


def lacks_usage(route: Route, facts: BodyFacts) -> bool:
    """The other APIs report usage unasked."""
    options = facts.stream_options
    is_optional = facts.stream and route.api in (Api.CHAT, Api.COMPLETIONS)
    return is_optional and options is not None and not options.get("include_usage")


class _WithoutUsage:
    """A sink that drops the event with a stream's usage, which the client did not ask for."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write_events(self, events: Sequence[Event]) -> None:
        if kept := [rest for event in events if (rest := _without_usage(event))]:
            self._sink.write_events(kept)

    def attach(self, feed: Feed | None) -> None:
        self._sink.attach(feed)

    def accepts_encoding(self, coding: str) -> bool:
        return False

    def write_head(self, head: Head) -> None:
        self._sink.write_head(head)

    def write_body(self, piece: bytes) -> None:
        self._sink.write_body(piece)

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        return self._sink.chunk_writer()


def _without_usage(event: Event) -> Event | None:
    if event.data is not None:
        return None if _is_only_usage(event.data) else event
    if b'"prompt_tokens"' not in event.raw:
        return event
    # A resumed stream's events come unparsed, and several at a time.
    kept = [each for each in event.raw.split(b"\n\n") if not _is_only_usage(parse_event(each))]
    return event._replace(raw=raw) if (raw := b"\n\n".join(kept)) else None


def _is_only_usage(event: Json | None) -> bool:
    data = as_object(event)
    return bool(data.get("usage")) and not data.get("choices") and not data.get("error")
