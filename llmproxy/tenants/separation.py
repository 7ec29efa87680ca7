"""What keeps one key from learning of another's requests through the engines that they share."""

from llmproxy.config.schema import Auth, ClientKey


def has_several_names(auth: Auth) -> bool:
    return any(key.name != auth.keys[0].name for key in auth.keys)


def cache_of(auth: Auth, key: ClientKey | None) -> str:
    """Names the part of the engines' caches that a key uses. It is empty if all keys share them."""
    is_separate = has_several_names(auth) if auth.separate_caches is None else auth.separate_caches
    if not (key and is_separate):
        return ""
    return f"group {key.cache_group}" if key.cache_group else f"key {key.name}"
