"""What keeps one key from learning of another's requests through the engines that they share."""

from hashlib import sha256

from llmproxy.config.schema import Auth, ClientKey
from llmproxy.protocol.prompt_content import encode_text


def has_several_names(auth: Auth) -> bool:
    return any(key.name != auth.keys[0].name for key in auth.keys)


def cache_of(auth: Auth, key: ClientKey | None) -> str:
    """Names the part of the engines' caches that a key uses. It is empty if all keys share them."""
    is_separate = has_several_names(auth) if auth.separate_caches is None else auth.separate_caches
    if not (key and is_separate):
        return ""
    return f"group {key.cache_group}" if key.cache_group else f"key {key.name}"


def salt_for(cache: str, clients_salt: str) -> str:
    """Whatever salt a client sends, it stays within its own part of the cache."""
    return sha256(sha256(encode_text(cache)).digest() + encode_text(clients_salt)).hexdigest()
