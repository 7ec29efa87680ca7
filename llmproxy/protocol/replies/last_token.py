"""Tells a response that vLLM aborted from a whole one, although it calls both `completed`.

Asked with `enable_response_messages`, vLLM lists the tokens that it generated beside their text. A whole
reply ends with a stop token or a stop string, which is among the tokens but not in the text. An aborted one
has every token in its text. So the text of the last token decides, and no stop token need be known.
"""

import re
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from llmproxy.protocol.coercion import as_integer, is_true
from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import Json, as_object

ASK_FOR_TOKENS = "enable_response_messages"

_MESSAGES = b',"input_messages":['
_NO_MESSAGES = b',"input_messages":null,"output_messages":null'
_MAX_TRIES = 4
_MAX_STOPS = 1024
_MAX_STOP_LENGTH = 1024
_EXTRA_TOKENS = 16  # A step may go on for a few tokens after a stop string.
_MAX_KNOWN_TOKENS = 4096
_PART_OF_A_CHARACTER = "\ufffd"
_CONTROL_TOKEN = re.compile(r"<.+>|\[.+\]")

# Gives the text of tokens, with the special ones. None if the server has no way to tell.
Detokenize = Callable[[list[int]], Awaitable[str | None]]


class EndingTerms(NamedTuple):
    """What a request says about how its reply may end."""

    stop_strings: tuple[str, ...] = ()
    stop_tokens: tuple[int | None, ...] = ()
    shows_stop: bool = False  # What ended the reply stays in its text.
    wants_messages: bool = False  # The client asked for the tokens itself.
    is_background: bool = False

    @property
    def can_be_checked(self) -> bool:
        """A background response is checked when it is retrieved, and by then its request is gone."""
        return not (self.is_background and (self.stop_strings or self.stop_tokens or self.shows_stop))


class Generated(NamedTuple):
    text: str
    tokens: list[int]


def read_ending_terms(fields: Json) -> EndingTerms:
    strings = [each[-_MAX_STOP_LENGTH:] for each in _listed(fields.get("stop")) if type(each) is str and each]
    return EndingTerms(
        tuple(strings),
        tuple(map(as_integer, _listed(fields.get("stop_token_ids")))),
        is_true(fields.get("include_stop_str_in_output")),
        is_true(fields.get(ASK_FOR_TOKENS)),
        is_true(fields.get("background")),
    )


def take_messages(reply: bytes, is_event: bool) -> tuple[bytes, Generated | None]:
    """Gives a response or its closing event as it would have been unasked, and what was generated.

    The messages are a response's last members. A search proposes where they start, and parsing what follows
    proves it. The rest is not parsed again.
    """
    start = len(reply)
    for _ in range(_MAX_TRIES):  # The messages of gpt-oss can hold a client's own JSON.
        if (start := reply.rfind(_MESSAGES, 0, start)) < 0:
            break
        tail = parse_object((b'{"response":{' if is_event else b"{") + reply[start + 1 :]) or {}
        members = as_object(tail.get("response")) if is_event else tail
        if list(members) == ["input_messages", "output_messages"]:
            # After the last list come only the event's number and type.
            return reply[:start] + _NO_MESSAGES + reply[reply.rindex(b"]") + 1 :], _last_generated(members)
    return reply, None


class TokenTexts:
    """Remembers the texts of the tokens that replies ended with, which are nearly always the same few."""

    def __init__(self) -> None:
        self._texts: dict[tuple[Hashable, int], str] = {}  # The one that was used last comes last.

    async def text_of(self, tokenizer: Hashable, token: int, detokenize: Detokenize) -> str | None:
        texts, key = self._texts, (tokenizer, token)
        if (text := texts.pop(key, None) or await detokenize([token])) is not None:
            texts[key] = text
            if len(texts) > _MAX_KNOWN_TOKENS:
                del texts[next(iter(texts))]
        return text


async def was_aborted(generated: Generated, last: str, terms: EndingTerms, detokenize: Detokenize) -> bool:
    """`last` is the text of the last token. For a reply that a stop token ended, the server is not asked."""
    text, tokens = generated
    is_partial = _PART_OF_A_CHARACTER in last
    # Some tokenizers drop a space that starts a text.
    if tokens[-1] in terms.stop_tokens or not (is_partial or text.endswith(last or " ")):
        return False
    if terms.shows_stop and _CONTROL_TOKEN.fullmatch(last):
        return False
    # The text may end like the last token by chance, so the tokens before it settle the matter.
    longest = max((len(each.encode(errors="replace")) for each in terms.stop_strings), default=0)
    tail = await detokenize(tokens[-longest - _EXTRA_TOKENS :]) or ""
    if any(each in tail for each in terms.stop_strings):
        return False
    return is_partial or text.endswith(last * 2) or not tail.endswith(last * 2)


def _listed(value: object) -> list[object]:
    return value[:_MAX_STOPS] if type(value) is list else [value] if value else []


def _last_generated(members: Json) -> Generated | None:
    """gpt-oss lists no tokens, but it has a status for an abort."""
    messages = members["output_messages"]
    for message in map(as_object, reversed(messages) if type(messages) is list else ()):
        text, tokens = message.get("message"), message.get("tokens")
        if type(text) is str and type(tokens) is list and tokens and type(tokens[-1]) is int:
            return Generated(text, tokens)
    return None
