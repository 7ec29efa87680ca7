"""The changes to a request's body that `metering.exact` and `auth.separate_caches` call for."""

from collections.abc import Callable, Sequence
from hashlib import sha256

from llmproxy.config.schema import ClientKey, Config
from llmproxy.gateway.sink import Feed, Head, Sink
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.prompt_content import encode_text
from llmproxy.protocol.replies.facts import Event, as_object
from llmproxy.protocol.routes import Api, Route


def must_ask_for_usage(config: Config, route: Route, facts: BodyFacts) -> bool:
    """The other APIs report usage unasked."""
    options = facts.stream_options
    return (
        config.metering.exact
        and facts.stream
        and route.api in (Api.CHAT, Api.COMPLETIONS)
        and options is not None
        and not options.get("include_usage")
    )


def amendments(config: Config, route: Route, facts: BodyFacts, key: ClientKey | None) -> dict[str, object]:
    """Gives the members to set in the body. By default there are none."""
    members: dict[str, object] = {}
    if must_ask_for_usage(config, route, facts):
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
    return members


class WithoutUsage:
    """A sink that drops the event with a stream's usage, which the client did not ask for."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write_events(self, events: Sequence[Event]) -> None:
        if kept := [event for event in events if not _is_only_usage(event)]:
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


def _is_only_usage(event: Event) -> bool:
    data = as_object(event.data)
    return bool(data.get("usage")) and not data.get("choices") and not data.get("error")
