"""Changes a request's body before it is sent on. A large body is edited in a worker, off the event loop."""

from llmproxy.gateway.intake import Body
from llmproxy.gateway.workers import Workers
from llmproxy.protocol.rewrite import edit_members, rewrite_model
from llmproxy.protocol.split.foreign import without_foreign_parameters


class BodyEditor:
    def __init__(self, body: Body, content_type: str, workers: Workers, key_name: str) -> None:
        self._body = body
        self._content_type = content_type
        self._workers = workers
        self._key_name = key_name

    async def set_model(self, model: str) -> None:
        body = self._body
        body.replace(
            await self._workers.run(self._key_name, rewrite_model, body.data, self._content_type, model)
        )

    async def set_members(self, members: dict[str, object]) -> None:
        """Sets members of a JSON body, and removes those whose value is None."""
        self._body.replace(await self.edited(members))

    async def edited(self, members: dict[str, object]) -> bytes:
        """Gives what `set_members` would make of the body, and leaves the body as it is."""
        return await self._workers.run(self._key_name, edit_members, self._body.data, members)

    async def remove_foreign_parameters(self) -> None:
        body = self._body
        body.replace(await self._workers.run(self._key_name, without_foreign_parameters, body.data))
