"""One request's body, in the forms that the servers of a pool with `split` are sent."""

from llmproxy.config.schema import Split
from llmproxy.gateway.editor import BodyEditor
from llmproxy.protocol.body import BodyFacts
from llmproxy.protocol.routes import Api
from llmproxy.protocol.split.connectors import Members

_LOCAL_PREFILL = "disagg_local_prefill"


class Bodies:
    def __init__(self, config: Split, api: Api, facts: BodyFacts, editor: BodyEditor) -> None:
        self.api = api
        self.terms = facts.split_terms
        self.is_stream = facts.stream
        self._has_foreign_parameters = facts.has_foreign_parameters
        self._marks_whole = config.local_prefill and facts.is_json
        self._editor = editor

    async def enter_pool(self) -> None:
        """Makes the request's own body one that a decode server of this pool can be sent whole."""
        if self._has_foreign_parameters:
            await self._editor.remove_foreign_parameters()
        if self._marks_whole:
            await self._editor.set_members({_LOCAL_PREFILL: True})

    async def leave_pool(self) -> None:
        if self._marks_whole:
            await self._editor.set_members({_LOCAL_PREFILL: None})

    async def for_leg(self, members: Members) -> bytes:
        return await self._editor.edited({_LOCAL_PREFILL: None, **members} if self._marks_whole else members)
