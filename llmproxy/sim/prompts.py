"""Reads the prompts that bypass the chat template: plain texts, and token ids."""

from typing import TypeGuard

from llmproxy.sim.bodies import Body, optional
from llmproxy.sim.errors import ApiError
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.template import has_media
from llmproxy.sim.tokens import BOS, VOCABULARY_SIZE, from_token_ids


def plain_prompts(body: Body, key: str, text_prefix: bytes = b"") -> list[bytes]:
    """Reads a text, a list of token ids, or a list of either."""
    value = body.get(key)
    batch = value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]
    prompts = []
    for item in batch:
        if isinstance(item, str):
            prompts.append(text_prefix + item.encode())
        elif _are_token_ids(item):
            prompts.append(from_token_ids(item))
        else:
            raise ApiError(400, f"`{key}` must be a text, token ids, or a list of them.", key)
    return prompts


def special_tokens(body: Body, settings: SimSettings) -> bytes:
    """Gives what the tokenizer puts before a plain text."""
    wanted = optional(body, "add_special_tokens", bool) is not False
    return BOS if wanted and settings.add_bos else b""


def forwarded_prompt(body: Body, messages: list[Body], settings: SimSettings) -> bytes | None:
    """Gives the ids in `kv_transfer_params` if they replace the messages. vLLM ignores them silently."""
    ids = (optional(body, "kv_transfer_params", dict) or {}).get("prompt_token_ids")
    allowed = settings.enable_prompt_token_ids or settings.kv_connector
    if ids is None or not allowed or has_media(messages):
        return None
    if not ids or not _are_token_ids(ids):
        message = "`kv_transfer_params['prompt_token_ids']` must be a non-empty list of token ids."
        raise ApiError(400, message, "kv_transfer_params.prompt_token_ids")
    return from_token_ids(ids)


def _are_token_ids(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(
        type(each) is int and 0 <= each < VOCABULARY_SIZE for each in value
    )
