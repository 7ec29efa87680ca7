"""The changes to a request's body that a key's limits, separate caches and `metering.exact` call for."""

from collections.abc import Callable, Sequence

from llmproxy.config.schema import ClientKey, Config
from llmproxy.dispatch.keyring import may_raise_priority
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.replies.facts import Event, Json, as_object
from llmproxy.protocol.replies.stream import parse_event
from llmproxy.protocol.routes import Api, Route
from llmproxy.relay.sink import Feed, Head, Sink
from llmproxy.tenants.separation import cache_of, has_several_names, salt_for


class Amendments:
    """The changes that are meant for our own engines alone. An external pool gets what the client wrote."""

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


def restrictions(config: Config, route: Route, facts: BodyFacts, key: ClientKey | None) -> dict[str, object]:
    """Gives the members that this key may not choose, with their values for every pool."""
    members: dict[str, object] = {}
    if (facts.priority or 0) < 0 and not may_raise_priority(key):
        members["priority"] = 0
    if has_several_names(config.auth):
        # An engine stores a response under its `request_id`, and SGLang knows a running request by its `rid`.
        # Two keys could choose the same, so the engine makes up a random one instead.
        members["rid"] = None
        if route.api is Api.RESPONSES:
            members["request_id"] = None
    return members


def amendments_for(
    config: Config, route: Route, facts: BodyFacts, key: ClientKey | None
) -> Amendments | None:
    members: dict[str, object] = {}
    is_exact = key is not None if config.metering.exact is None else config.metering.exact
    if is_exact and lacks_usage(route, facts):
        options = {**(facts.stream_options or {}), "include_usage": True}
        options.pop("continuous_usage_stats", None)  # It would now put usage into every event.
        members["stream_options"] = options
    takes_salt = route.computes and facts.is_json and route.api is not Api.AUDIO
    if takes_salt and (cache := cache_of(config.auth, key)):
        members["cache_salt"] = salt_for(cache, facts.cache_salt)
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
