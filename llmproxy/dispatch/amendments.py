"""The changes to a request's body that aliases, a key's limits, separate caches and metering call for."""

from llmproxy.config.schema import ClientKey, Config
from llmproxy.contract import Edits
from llmproxy.dispatch.keyring import may_raise_priority
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.keys import salt_for
from llmproxy.protocol.routes import Api, Route
from llmproxy.scheduling.request import Request
from llmproxy.tenants.separation import cache_of, has_several_names


def edits_for(
    config: Config, route: Route, facts: BodyFacts, key: ClientKey | None, request: Request
) -> Edits | None:
    """Gives None for a body that passes as it came."""
    members: dict[str, object] = {}
    if request.model != facts.model or request.is_fallback:
        members["model"] = request.model
    if (facts.priority or 0) < 0 and not may_raise_priority(key):
        members["priority"] = 0
    if key and has_several_names(config.auth):
        # An engine stores a response under its `request_id`, and SGLang knows a running request by its `rid`.
        # Two keys could choose the same, so the engine makes up a random one instead.
        chosen = ("rid", "request_id") if route.api is Api.RESPONSES else ("rid",)
        members |= {name: None for name in chosen if facts.is_json and name not in facts.absent}
    cache = cache_of(config.auth, key) if key else ""
    # The rest is meant for our own engines, so an external pool gets what the client wrote.
    if not request.pool.config.external:
        is_exact = key is not None if config.metering.exact is None else config.metering.exact
        if is_exact and lacks_usage(route, facts):
            options = {**(facts.stream_options or {}), "include_usage": True}
            options.pop("continuous_usage_stats", None)  # It would now put usage into every event.
            members["stream_options"] = options
        if cache and route.computes and facts.is_json and route.api is not Api.AUDIO:
            members["cache_salt"] = salt_for(cache, facts.cache_salt)
    media_salt = cache if facts.has_media_ids else ""
    return Edits(members, media_salt) if members or media_salt else None


def lacks_usage(route: Route, facts: BodyFacts) -> bool:
    """The other APIs report usage unasked."""
    options = facts.stream_options
    is_optional = facts.stream and route.api in (Api.CHAT, Api.COMPLETIONS)
    return is_optional and options is not None and not options.get("include_usage")
