"""Finds the API key that a request presents, and makes the salt that keeps its prompts from other keys."""

import secrets
from collections.abc import Mapping
from hashlib import sha256
from typing import TypeVar

from llmproxy.protocol.errors import Refused
from llmproxy.protocol.prompt_content import encode_text

T = TypeVar("T")


def presented_keys(headers: Mapping[str, str]) -> tuple[str, str]:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    return bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "").strip()


def new_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


def key_digest(key: str) -> bytes:
    """Keys are compared as digests, so the time taken says nothing of how much of one was right."""
    return sha256(key.encode("utf-8", "surrogateescape")).digest()


def authenticate(keys: Mapping[bytes, T], headers: Mapping[str, str]) -> T:
    """Gives the entry of the request's key among `keys`, which are by digest, or refuses with 401."""
    if not keys:
        message = "This gateway requires an API key but has none configured, so it admits nobody."
        raise Refused(401, "invalid_api_key", message)
    presented = presented_keys(headers)
    for key in presented:
        if (entry := keys.get(key_digest(key))) is not None:
            return entry
    if any(presented):
        raise Refused(401, "invalid_api_key", "The API key is not valid.")
    raise Refused(401, "missing_api_key", "Send an API key as `Authorization: Bearer` or `x-api-key`.")


def salt_for(cache: str, clients_salt: str) -> str:
    """Whatever salt a client sends, it stays within its own part of the cache."""
    return sha256(sha256(encode_text(cache)).digest() + encode_text(clients_salt)).hexdigest()
