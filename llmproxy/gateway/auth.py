"""Client keys, and what each may do."""

from collections import Counter
from collections.abc import Mapping
from hashlib import sha256

from llmproxy.config.schema import Auth, ClientKey, Criticality
from llmproxy.protocol.errors import Refused, quoted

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

    def configure(self, config: Auth) -> None:
        self._keys = {key_digest(entry.key.get_secret_value()): entry for entry in config.keys}

    def authenticate(self, headers: Mapping[str, str]) -> ClientKey | None:
        """None when no keys are configured."""
        if not self._keys:
            return None
        presented = presented_keys(headers)
        for key in presented:
            if entry := self._keys.get(key_digest(key)):
                return entry
        if any(presented):
            raise Refused(401, "invalid_api_key", "The API key is not valid.")
        raise Refused(401, "missing_api_key", "Send an API key as `Authorization: Bearer` or `x-api-key`.")

    def enter(self, key: ClientKey) -> None:
        if key.max_concurrent and self._running[key.name] >= key.max_concurrent:
            message = f"This key may have {key.max_concurrent} requests at once."
            raise Refused(429, "too_many_concurrent_requests", message, retry_after=1)
        self._running[key.name] += 1

    def leave(self, key: ClientKey) -> None:
        self._running[key.name] -= 1


def check_model(key: ClientKey, model: str) -> None:
    if key.models is not None and model not in key.models:
        allowed = ", ".join(sorted(key.models)) or "none"
        raise Refused(
            403, "model_not_allowed", f"This key may not use {quoted(model)}. It may use: {allowed}."
        )


def capped(criticality: Criticality, key: ClientKey) -> Criticality:
    return max(criticality, key.max_criticality, key=_RANK.index)


def may_raise_priority(key: ClientKey | None) -> bool:
    """In vLLM a priority below 0 jumps the engine's queue, which a key with a ceiling must not."""
    return key is None or key.max_criticality is Criticality.CRITICAL
