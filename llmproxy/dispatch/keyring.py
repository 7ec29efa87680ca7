"""Client keys, and what each may do."""

from collections.abc import Mapping

from llmproxy.config.schema import Auth, ClientKey, Criticality
from llmproxy.protocol.keys import authenticate, key_digest, new_key

_RANK = tuple(Criticality)


class Keyring:
    def __init__(self) -> None:
        self._keys: dict[bytes, ClientKey] = {}
        self._by_fingerprint: dict[str, ClientKey] = {}
        self._secret = new_key()
        self.has_several_names = False
        self._had_keys = False
        self._is_required = False
        self._closed_because = ""

    def configure(self, config: Auth, closed_because: str = "") -> None:
        """With `closed_because`, having no keys admits nobody, and that sentence is the lockout."""
        self._keys = {entry.digest: entry for entry in config.keys}
        self._by_fingerprint = {fingerprint(entry): entry for entry in config.keys}
        for mark, entry in self._by_fingerprint.items():
            self._keys[key_digest(self.stand_in(mark))] = entry
        self.has_several_names = len({entry.name for entry in config.keys}) > 1
        # Revoking the last key must not open the gateway to everyone.
        self._had_keys |= bool(config.keys)
        self._is_required = config.required or bool(closed_because)
        self._closed_because = closed_because

    @property
    def is_open(self) -> bool:
        return not (self._had_keys or self._is_required)

    @property
    def lockout(self) -> str:
        """Tells the operator why nobody is admitted. It is empty while somebody is."""
        if self._keys or self.is_open:
            return ""
        if self._closed_because:
            return self._closed_because
        if self._is_required:
            return "Nobody is admitted, because auth.required is set and there are no keys. Add a key."
        return (
            "Nobody is admitted, because the last key was removed. "
            "Add a key, or restart the proxy to open it to everyone."
        )

    def authenticate(self, headers: Mapping[str, str]) -> ClientKey | None:
        """None when anyone may call."""
        return None if self.is_open else authenticate(self._keys, headers)

    def find(self, mark: str) -> ClientKey | None:
        """Gives the key with this fingerprint, unless it was revoked."""
        return self._by_fingerprint.get(mark)

    def stand_in(self, mark: str) -> str:
        """Gives the secret with which this process acts for a key, whose own secret is never kept."""
        return self._secret + mark

    def names(self) -> dict[bytes, str] | None:
        """Gives the keys' names by their digests, or None when anyone may call."""
        return None if self.is_open else {digest: key.name for digest, key in self._keys.items()}


def fingerprint(key: ClientKey) -> str:
    """Tells a key from the others of its name, and can be stored."""
    return key_digest(key.name + key.digest.hex()).hex()[:16]


def capped(criticality: Criticality, key: ClientKey) -> Criticality:
    return max(criticality, key.max_criticality, key=_RANK.index)


def may_raise_priority(key: ClientKey | None) -> bool:
    """In vLLM a priority below 0 jumps the engine's queue, which a key with a ceiling must not."""
    return key is None or key.max_criticality is Criticality.CRITICAL
