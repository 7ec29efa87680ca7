"""Keeps one key from taking over the stored responses of another.

vLLM lets a client choose its response's id with `request_id`, and stores responses by id alone.
"""

from time import monotonic

from llmproxy.config.schema import Auth
from llmproxy.state.sessions import Binding, Sessions, state_key

NOT_STORED = ""  # This stands for the endpoint of a resumed response, which no server has whole.


class Owners:
    def __init__(self, auth: Auth, sessions: Sessions) -> None:
        self._key_names = {key.name for key in auth.keys}
        self._sessions = sessions

    async def is_taken(self, response_id: str, key_name: str) -> bool:
        """Whether the id belongs to another key, on this replica or in the shared store."""
        await self._sessions.recall_owners(self._keys_of_others(response_id, key_name))
        return self._is_known_as_taken(response_id, key_name)

    def record(self, response_id: str, key_name: str, owner: Binding, client_chose_id: bool) -> None:
        if not (client_chose_id and self._is_known_as_taken(response_id, key_name)):
            self._sessions.set_response_owner(state_key(key_name, response_id), owner, monotonic(), key_name)

    def _is_known_as_taken(self, response_id: str, key_name: str) -> bool:
        now = monotonic()
        return any(
            self._sessions.response_owner(key, now) for key in self._keys_of_others(response_id, key_name)
        )

    def _keys_of_others(self, response_id: str, key_name: str) -> list[bytes]:
        return [state_key(name, response_id) for name in self._key_names if name != key_name]
