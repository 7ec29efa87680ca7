"""From what a client asked for to the request that a pool schedules."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import ClientKey, Criticality
from llmproxy.dispatch.fallbacks import Fallbacks
from llmproxy.dispatch.keyring import capped
from llmproxy.dispatch.routing import Routing
from llmproxy.fleet.catalog import UNLISTED, Resolution
from llmproxy.fleet.topology import parse_place
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.header_names import RANK
from llmproxy.protocol.prompt import blocks_for_model
from llmproxy.protocol.routes import Route
from llmproxy.scheduling.request import Request
from llmproxy.sessions import Binding, Sessions, state_key
from llmproxy.telemetry.records import RequestRecord
from llmproxy.tenants.separation import cache_of

# This stands for the endpoint of a response that none has stored.
NOT_STORED = ""
_BACKGROUND = Criticality.BACKGROUND
_MAX_TOPOLOGY_KEY = 1024
_RANK_NUMBER = re.compile(r"\s*\+?[0-9]{1,8}\s*")


class Resolver:
    def __init__(self, routing: Routing, sessions: Sessions) -> None:
        self.routing = routing
        self._catalog = routing.catalog
        self._sessions = sessions
        config = routing.config
        criticalities = {Criticality.STANDARD, *(model.criticality for model in config.models.values())}
        self._has_rivals = len({key.name for key in config.auth.keys}) > 1 or len(criticalities) > 1

    async def prefetch(self, key_name: str, route: Route, facts: BodyFacts, session: str) -> None:
        """Fetches what `resolve` needs and this process may not know yet."""
        if self._sessions.is_shared:
            await self._sessions.recall(key_name, session, route.stored_response or facts.previous_response)
        if pools := self._catalog.may_have_loaded(facts.model):
            await asyncio.gather(*(pool.checks.list_models() for pool in pools))

    def resolve(
        self,
        record: RequestRecord,
        route: Route,
        headers: Mapping[str, str],
        facts: BodyFacts,
        key: ClientKey | None,
        session: str,
        minted: bool,
    ) -> Ticket:
        key_name = key.name if key else ""
        session_key = state_key(key_name, session)
        response = route.stored_response or facts.previous_response
        owner = self._owner(response, key) if response else None
        # Without a session, a conversation keeps its weighted target by its opening.
        identity = (minted and facts.prompt.conversation) or int.from_bytes(session_key[-8:])
        found = self._model(facts.model, route, owner, session_key, identity, key)
        pool, target, criticality, label = found
        record.model = label
        record.pool = pool.name
        record.stream = facts.stream
        record.target = "" if label is UNLISTED else target
        record.prompt_tokens = int(facts.prompt.size / pool.token_length.bytes_per_token) + 1
        place = headers.get("X-Topology-Key")
        request = Request(
            pool=pool,
            model=target,
            path=route.path,
            headers=headers,
            criticality=capped(criticality, key) if key else criticality,
            stream=facts.stream,
            prompt_tokens=record.prompt_tokens,
            max_tokens=facts.max_tokens,
            key_name=key_name,
            label=label,
            blocks=self._blocks(facts, found, key),
            place=(place and parse_place(place[:_MAX_TOPOLOGY_KEY])) or self.routing.place,
            computes=route.computes,
            sequences=facts.sequences,
            weight=key.weight if key else 1.0,
        )
        request.has_rivals = self._has_rivals
        if facts.is_flex or request.criticality is _BACKGROUND:
            request.demote()
        request.can_pin_rank_since = route.obeys_rank_header_since
        if (named_rank := headers.get(RANK)) is not None:
            request.named_rank = int(named_rank) if _RANK_NUMBER.fullmatch(named_rank) else -1
        if owner and owner.pool == pool.name:
            request.pinned = owner.endpoint
        return Ticket(request, record, session_key, minted)

    def implied_model(self, key: ClientKey | None) -> str:
        """Gives the model for a GET that names none, if all that the key may use are in one pool.

        Any other choice would be a guess, and another model's voices or tokenizer would pass for right.
        """
        catalog, allowed = self._catalog, key.models if key else None
        if allowed is None and catalog.resolve(""):
            return ""
        names = list(catalog.entries(allowed))
        if len({found.pool.name for name in names if (found := catalog.resolve(name))}) == 1:
            return names[0]
        raise Refused(
            400, "model_required", f"{catalog.not_found('', allowed)} Add `?model=NAME` to the URL."
        )

    def fallbacks(self, request: Request, facts: BodyFacts, key: ClientKey | None) -> Fallbacks | None:
        # Only the endpoint that holds a stored response can continue it.
        if not (request.computes and self._catalog.has_fallbacks(request.label)) or facts.previous_response:
            return None
        first = Resolution(request.pool, request.model, request.criticality, request.label)
        return Fallbacks(request, self._catalog.fallbacks(first, key.models if key else None))

    def redirect(self, ticket: Ticket, to: Resolution, facts: BodyFacts, key: ClientKey | None) -> Ticket:
        """Gives the ticket of the same request for a fallback."""
        record = ticket.record
        record.pool, record.target = to.pool.name, to.target
        record.fallbacks += (to.target,)
        record.endpoint = record.rank = None
        blocks = self._blocks(facts, to, key)
        request = replace(ticket.request, pool=to.pool, model=to.target, blocks=blocks, trail=[])
        request.is_underway = request.is_parked = request.was_held = request.has_queued = False
        request.skips_cache_line = False
        request.is_fallback = True
        redirected = Ticket(request, record, ticket.session_key, ticket.minted)
        redirected.broken, redirected.waited = ticket.broken, ticket.waited
        redirected.is_first_attempt = ticket.is_first_attempt
        redirected.note_attempt(ticket.lease)
        return redirected

    def _blocks(self, facts: BodyFacts, to: Resolution, key: ClientKey | None) -> Sequence[int]:
        """Keys with different salts share no cached block."""
        model = to.pool.cache_name(to.target)
        cache = cache_of(self.routing.config.auth, key)
        return blocks_for_model(facts.prompt, f"{model}\0{cache}" if cache else model)

    def _owner(self, response: str, key: ClientKey | None) -> Binding | None:
        """Without client keys an unknown id is sent on, for the back end to judge."""
        owner = self._sessions.response_owner(
            state_key(key.name if key else "", response), self._sessions.clock()
        )
        if owner:
            if owner.endpoint == NOT_STORED:
                raise _no_response(response, "Its server failed while it streamed, so it was not stored.")
            destination = self.routing.destinations.get(owner.pool)
            if not destination or owner.endpoint not in destination.gate.pool.by_name:
                raise _no_response(response, "The endpoint that held it has left its pool.")
        elif key:
            raise _no_response(response, "It has expired, or was made with another key.")
        return owner

    def _model(
        self,
        name: str,
        route: Route,
        owner: Binding | None,
        session_key: bytes,
        identity: int,
        key: ClientKey | None,
    ) -> Resolution:
        if owner and not name:
            return Resolution(
                self.routing.destinations[owner.pool].gate.pool, "", Criticality.STANDARD, owner.model
            )
        if key:
            self._catalog.check_allowed(name, key.models)
        if owner or self._catalog.is_weighted(name):
            bindings = [owner] if owner else self._sessions.bindings(session_key, self._sessions.clock())
            drawn = next((f"{b.pool}/{b.target}" for b in bindings if b.model == name), "")
            # The draw comes from a hash, so a session's concurrent first requests agree, on every replica.
            found = self._catalog.resolve(name, drawn, identity % 2**48 / 2**48, owner is not None)
        else:
            found = self._catalog.resolve(name)
        if found is None:
            if not name and route.stored_response:
                raise _no_response(route.stored_response, "No endpoint is known to hold it.")
            raise self._catalog.not_found(name, key.models if key else None)
        return found


def _no_response(response: str, cause: str) -> Refused:
    return Refused(404, "response_not_found", f"The response {quoted(response)} was not found. {cause}")
