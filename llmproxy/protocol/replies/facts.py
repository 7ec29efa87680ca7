"""The values that readers give."""

import re
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple

Json = dict[str, Any]

_MAX_TOKENS = 10**12
_MAX_MESSAGE = 2000
# Errors without a numeric code name their kind instead. Any other kind is the server's fault.
_STATUS_OF_KIND = MappingProxyType(
    {
        "invalid_request_error": 400,
        "invalid_prompt": 400,
        "BadRequestError": 400,
        "context_length_exceeded": 400,
        "authentication_error": 401,
        "billing_error": 402,
        "insufficient_quota": 402,
        "permission_error": 403,
        "not_found_error": 404,
        "request_too_large": 413,
        "rate_limit_error": 429,
        "rate_limit_exceeded": 429,
        "overloaded_error": 503,
    }
)
# This is how older vLLM's messages begin when its engine has died, and while it drains. It is only a hint.
_ENGINE_DOWN = ("EngineCore", "cannot schedule new futures")
# No status or code sets these two kinds of 400 apart from the others on every server.
_OF_LENGTH = re.compile(r"context (length|size|window)|max_model_len|maximum model length")
_OF_ACCOUNT = re.compile(
    r"\b(credits?|billing|quota|api key|usage limits?|subscription|organi[sz]ation|account)\b(?![\"'`])",
    re.IGNORECASE,
)
_NO_SUCH_RANK = re.compile(r"data_parallel_rank \d+ is out of range \[0, (\d{1,8})\)")


class Kind(Enum):
    """What an event of a stream is to its client."""

    KEEP_ALIVE = auto()  # A comment or a ping. It says nothing, and is no sign of progress.
    PRELUDE = auto()  # It only prepares for content, so it is worthless if the attempt fails next.
    CONTENT = auto()  # Once the client has this, the request cannot start over.
    FAILURE = auto()  # An abort or a server's error, and everything after it.


class Event(NamedTuple):
    kind: Kind
    raw: bytes  # As it came, with the empty line that ends it.
    data: Any = None  # Its parsed JSON, if it has any.


class Output(NamedTuple):
    """What an event adds to a reply."""

    text: str = ""
    reasoning: str = ""


class Usage(NamedTuple):
    prompt: int  # Cached tokens are included.
    output: int
    cached: int | None  # None when the engine does not say.


class EngineError(NamedTuple):
    """An error that a back end reported, in a body or in an event."""

    status: int
    message: str
    engine_is_down: bool  # The server says so itself, so the request is not to blame.
    may_be_bad_request: bool  # llama.cpp reports a client's mistakes as its own.

    @property
    def mentions_length(self) -> bool:
        return _OF_LENGTH.search(self.message) is not None

    @property
    def mentions_account(self) -> bool:
        """A word in quotes does not count, since that is how errors cite the request's own fields."""
        return _OF_ACCOUNT.search(self.message) is not None

    @property
    def lacks_rank(self) -> bool:
        return _NO_SUCH_RANK.match(self.message) is not None

    @property
    def rank_count(self) -> int:
        """How many ranks the server has, if it `lacks_rank`."""
        found = _NO_SUCH_RANK.match(self.message)
        return int(found[1]) if found else 0


def read_error(error: object) -> EngineError:
    fields = as_object(error)
    code, kind = fields.get("code"), fields.get("type")
    message = fields.get("message", error)
    message = message[:_MAX_MESSAGE] if isinstance(message, str) else ""
    if type(code) is int and 400 <= code < 600:
        status = code
    else:
        status = _STATUS_OF_KIND.get(str(kind)) or _STATUS_OF_KIND.get(str(code), 500)
    return EngineError(
        status, message, message.startswith(_ENGINE_DOWN), (code, kind) == (500, "server_error")
    )


def as_object(value: object) -> Json:
    """A back end may put anything anywhere. What is not an object is read as an empty one."""
    return value if type(value) is dict else {}


def as_count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < _MAX_TOKENS else None
