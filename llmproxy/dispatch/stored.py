"""Answers a relay's questions about the responses that the gateway keeps."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Mapping
from typing import TypeVar

from llmproxy.contract import Lookup, Purpose
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.turns import History, Turn
from llmproxy.sessions import state_key
from llmproxy.storage import StorageError

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT = 10.0
_LOG_INTERVAL = 60.0
_NO_HISTORY = History(b"", 0, "", {})


class StoredResponses:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._conversations = dispatcher.services.conversations
        self._clock = dispatcher.services.sessions.clock
        self._logged_at = -math.inf

    async def look_up(self, headers: Mapping[str, str], lookup: Lookup) -> History | bytes | None:
        """Raises `Refused`."""
        key = self._dispatcher.keyring.authenticate(headers)
        owner = key.name if key else ""
        found = await self._in_time(self._find(owner, lookup))
        if found is None and not await self._is_with_an_engine(owner, lookup.response):
            cause = "It was not stored, has expired or been deleted, or was made with another key."
            raise Refused(
                404, "response_not_found", f"The response {quoted(lookup.response)} was not found. {cause}"
            )
        return found

    async def keep(self, key_name: str, turn: Turn) -> bool:
        """Raises `Refused`."""
        config = self._dispatcher.resolver.routing.config.responses
        if not config.store:
            return False
        if not (is_kept := await self._in_time(self._conversations.keep(key_name, turn, config))):
            self._warn(
                "A response was not stored: it does not fit into its key's share of responses.max_storage"
            )
        return is_kept

    async def _find(self, owner: str, lookup: Lookup) -> History | bytes | None:
        conversations, config = self._conversations, self._dispatcher.resolver.routing.config
        if lookup.purpose is Purpose.DELETE:
            return b"" if await conversations.delete(owner, lookup.response, config.responses.keep) else None
        if lookup.purpose is Purpose.RETRIEVE:
            response = await conversations.response(owner, lookup.response)
            return response.body if response else None
        history = await conversations.history(owner, lookup.response) if lookup.response else _NO_HISTORY
        if history is None or not lookup.references:
            return history
        referenced = await conversations.items(owner, lookup.references, config.limits.max_body)
        return history._replace(referenced=referenced)

    async def _is_with_an_engine(self, owner: str, response_id: str) -> bool:
        """An engine has the background responses, and those from before `responses.store` was on."""
        sessions = self._dispatcher.services.sessions
        await self._dispatcher.catch_up()
        await sessions.recall(owner, "", response_id)
        return sessions.response_owner(state_key(owner, response_id), self._clock()) is not None

    async def _in_time(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await work
        except (StorageError, TimeoutError) as error:
            self._warn(f"Responses cannot be stored or read: {str(error) or 'the storage does not answer'}")
            message = "The gateway cannot reach its stored responses now."
            raise Refused(503, "storage_unavailable", message, retry_after=1) from None

    def _warn(self, problem: str) -> None:
        if self._clock() - self._logged_at >= _LOG_INTERVAL:
            self._logged_at = self._clock()
            log.warning("%s", problem)
