"""Client keys, and what each may do."""

from collections import Counter
from collections.abc import Mapping
from hashlib import sha256

from llmproxy.config.schema import Auth, ClientKey, Criticality
from llmproxy.protocol.errors import Refused
from llmproxy.tenants.reservation import too_many_at_once

_RANK = tuple(Criticality)


def presented_keys(headers: Mapping[str, str]) -> tuple[str, str]:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    return bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "").strip()


def key_digest(key: str) -> bytes:
    """Keys are compared as digests, so the time taken says nothing of how much of one was right."""
    return sha256(key.encode("utf-8", "surrogateescape")).digest()


class Keyring:
    def __init__(self) -> None:
        self._keys: dict[bytes, ClientKey] = {}
        self._running: Counter[str] = Counter()
        self.had_keys = False
        self._is_required = False

    def configure(self, config: Auth) -> None:
        self._keys = {entry.digest: entry for entry in config.keys}
        # Revoking the last key must not open the gateway to everyone.
        self.had_keys |= bool(config.keys)
        self._is_required = config.required

    @property
    def is_open(self) -> bool:
        return not (self.had_keys or self._is_required)

    @property
    def lockout(self) -> str:
        """Tells the operator why nobody is admitted. It is empty while somebody is."""
        if self._keys or self.is_open:
            return ""
        if self._is_required:
            return "Nobody is admitted, because auth.required is set and there are no keys. Add a key."
        return (
            "Nobody is admitted, because the last key was removed. "
            "Add a key, or restart the proxy to open it to everyone."
        )

    def authenticate(self, headers: Mapping[str, str]) -> ClientKey | None:
        """None when anyone may call."""
        if not self._keys:
            if self.is_open:
                return None
            message = "This gateway requires an API key but has none configured, so it admits nobody."
            raise Refused(401, "invalid_api_key", message)
        presented = presented_keys(headers)
        for key in presented:
            if entry := self._keys.get(key_digest(key)):
                return entry
        if any(presented):
            raise Refused(401, "invalid_api_key", "The API key is not valid.")
        raise Refused(401, "missing_api_key", "Send an API key as `Authorization: Bearer` or `x-api-key`.")

    def enter(self, key: ClientKey) -> None:
        """Counts this process alone, before a body is read. A reservation then counts all replicas."""
        if key.max_concurrent and self._running[key.name] >= key.max_concurrent:
            raise too_many_at_once(key.max_concurrent)
        self._running[key.name] += 1

    def leave(self, key: ClientKey) -> None:
        self._running[key.name] -= 1


def capped(criticality: Criticality, key: ClientKey) -> Criticality:
    return max(criticality, key.max_criticality, key=_RANK.index)


def may_raise_priority(key: ClientKey | None) -> bool:
    """In vLLM a priority below 0 jumps the engine's queue, which a key with a ceiling must not."""
    return key is None or key.max_criticality is Criticality.CRITICAL
