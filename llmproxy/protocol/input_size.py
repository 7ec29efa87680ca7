"""Measures the input of a request whose prompt is not read: embeddings, scores, batches and the like.

These routes have many shapes, so the body is walked whole. What matters is to tell text from media, since
an image costs the engine about the same whatever the length of its base64.
"""

from typing import Any

from llmproxy.protocol.prompt_content import MEDIA_SIZE, encode_text

_TOKEN_ID_SIZE = 4
_MAX_DEPTH = 12
_MAX_ITEMS = 256  # A longer list is measured by a sample of this many items.
# Each of these members holds one image, clip or file, or a list of them.
_MEDIA = frozenset(
    (
        *("audio", "audio_embeds", "audio_url", "input_audio", "ref_audio"),
        *("image", "image_embeds", "image_url", "images", "video", "video_embeds", "video_url", "videos"),
        *("file", "file_data", "prompt_embeds", "source"),
    )
)
# These never reach the prompt. The media of `features` has its placeholders among the token ids.
_SETTINGS = frozenset(
    (
        *("cache_salt", "chat_template", "embedding_types", "encoding_format", "features", "input_type"),
        *("kv_transfer_params", "label_token_ids", "model", "request_id", "sampling_params"),
        *("token_offsets", "type", "user", "uuid"),
    )
)
# A scoring model reads a single query again with each document.
_QUERIES = ("query", "queries", "text_1", "data_1")
_DOCUMENTS = ("documents", "items", "text_2", "data_2")


def input_size(body: dict[str, Any]) -> int:
    """Gives the bytes of text, or their equivalent, that the engine will read."""
    size = _size_of(body, 0)
    query = next((body[name] for name in _QUERIES if name in body), None)
    documents = next((body[name] for name in _DOCUMENTS if name in body), None)
    if query and _count(query) == 1:
        size += _size_of(query, 1) * (_count(documents) - 1)
    return size


def _count(inputs: object) -> int:
    """A list of numbers is the token ids of one input."""
    return len(inputs) if type(inputs) is list and inputs and type(inputs[0]) is not int else 1


def _size_of(value: object, depth: int) -> int:
    if type(value) is str:
        if value.startswith("data:") and ";base64," in value[:128]:
            return MEDIA_SIZE
        return len(value) if value.isascii() else len(encode_text(value))
    if depth >= _MAX_DEPTH:
        return 0
    if type(value) is list and value:
        if type(value[0]) is int:
            return len(value) * _TOKEN_ID_SIZE
        sample = value[:: len(value) // _MAX_ITEMS + 1]
        return sum(_size_of(item, depth + 1) for item in sample) * len(value) // len(sample)
    if type(value) is dict:
        return sum(
            MEDIA_SIZE * _count(member) if name in _MEDIA else _size_of(member, depth + 1)
            for name, member in value.items()
            if member and name not in _SETTINGS
        )
    return 0
