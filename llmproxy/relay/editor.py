"""Changes a request before it is sent on. A large body is edited in a worker, off the event loop."""

from collections.abc import Callable

from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.media_ids import rename_media
from llmproxy.protocol.multipart import boundary_of
from llmproxy.protocol.rewrite import add_members, edit_members, set_form_model
from llmproxy.protocol.split.foreign import without_foreign_parameters
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.intake import Body
from llmproxy.relay.parser_pool import Workers
from llmproxy.relay.query import with_model


class BodyEditor:
    def __init__(
        self, body: Body, client: Downstream, facts: BodyFacts, workers: Workers, key_name: str
    ) -> None:
        self._body = body
        self._client = client
        self._facts = facts
        self._absent = facts.absent
        self._workers = workers
        self._key_name = key_name

    async def set_members(self, members: dict[str, object]) -> None:
        """Sets members in one pass, and removes those whose value is None.

        A form or a query string has only its `model` to set.
        """
        body, client = self._body, self._client
        if self._facts.is_json:
            if members := {n: v for n, v in members.items() if v is not None or n not in self._absent}:
                body.replace(await self.edited(members))
                self._absent = self._absent.difference(members)
        elif isinstance(model := members.get("model"), str):
            if body.data and (boundary := boundary_of(client.headers.get("Content-Type", ""))):
                body.replace(
                    await self._workers.run(self._key_name, set_form_model, body.data, boundary, model)
                )
            else:
                client.query = with_model(client.query, model)

    async def edited(self, members: dict[str, object]) -> bytes:
        """Gives what `set_members` would make of a JSON body, and leaves the body as it is."""
        data, absent, facts = self._body.data, self._absent, self._facts
        if absent.issuperset(members) and None not in members.values():
            return add_members(data, members)  # It is one copy, and handing it to a worker would take two.
        present = ["model"] if facts.model else []
        if facts.cache_salt:
            present.append("cache_salt")
        return await self._workers.run(self._key_name, edit_members, data, members, present, absent)

    async def rename_media(self, rename: Callable[[str], str]) -> None:
        self._body.replace(await self._workers.run(self._key_name, rename_media, self._body.data, rename))

    async def remove_foreign_parameters(self) -> None:
        body = self._body
        body.replace(await self._workers.run(self._key_name, without_foreign_parameters, body.data))
