"""One request's body, in the forms that the servers of a pool with `split` are sent."""

from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.routes import Api
from llmproxy.protocol.split.connectors import Members
from llmproxy.relay.editor import BodyEditor


class Bodies:
    def __init__(self, api: Api, facts: BodyFacts, editor: BodyEditor) -> None:
        self.api = api
        self.terms = facts.split_terms
        self.is_stream = facts.stream
        self._has_foreign_parameters = facts.has_foreign_parameters
        self._editor = editor

    async def enter_pool(self) -> None:
        """Makes the request's own body one that a decode server of this pool can be sent whole."""
        if self._has_foreign_parameters:
            await self._editor.remove_foreign_parameters()

    async def for_leg(self, members: Members) -> bytes:
        return await self._editor.edited(members)
