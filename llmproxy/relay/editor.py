"""Edits a client's body for a back end. A large one is edited in a parser process, off the event loop."""

from collections.abc import Mapping
from functools import partial

from llmproxy.contract import Edits
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.keys import salt_for
from llmproxy.protocol.media_ids import rename_media
from llmproxy.protocol.multipart import boundary_of
from llmproxy.protocol.rewrite import add_members, edit_members, set_form_model
from llmproxy.protocol.split.foreign import without_foreign_parameters
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.parser_pool import ParserPool
from llmproxy.relay.query import with_model

_NO_EDITS = Edits({}, "")


class BodyEditor:
    """The edits of one attempt. Each starts from the client's own body, so a fallback has nothing to undo."""

    def __init__(
        self,
        client: Downstream,
        facts: BodyFacts,
        parsers: ParserPool,
        key_name: str,
        edits: Edits | None,
        drops_transfers: bool,
    ) -> None:
        self._client = client
        self._facts = facts
        self._parsers = parsers
        self._key_name = key_name
        self._edits = edits or _NO_EDITS
        self._drops_transfers = drops_transfers

    async def edit(self, body: bytes, more: Mapping[str, object] | None = None) -> bytes:
        """`more` are the members of one leg of a split request."""
        facts, parsers, key_name = self._facts, self._parsers, self._key_name
        members = {**self._edits.members, **more} if more else self._edits.members
        if not facts.is_json:
            model = members.get("model")
            return await self._set_model(body, model) if isinstance(model, str) else body
        if self._drops_transfers:
            body = await parsers.run(key_name, without_foreign_parameters, body)
        if self._edits.media_salt:
            body = await parsers.run(key_name, rename_media, body, partial(salt_for, self._edits.media_salt))
        if not members:
            return body
        if facts.absent.issuperset(members) and None not in members.values():
            return add_members(body, members)  # It is one copy, and handing it to a parser would take two.
        present = [
            name for name, value in (("model", facts.model), ("cache_salt", facts.cache_salt)) if value
        ]
        return await parsers.run(key_name, edit_members, body, members, present, facts.absent)

    async def _set_model(self, body: bytes, model: str) -> bytes:
        """A form or a query string has nothing else to edit."""
        client = self._client
        if body and (boundary := boundary_of(client.headers.get("Content-Type", ""))):
            return await self._parsers.run(self._key_name, set_form_model, body, boundary, model)
        client.query = with_model(client.query, model)
        return body
