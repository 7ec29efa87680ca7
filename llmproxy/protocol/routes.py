"""The inference routes: the only paths that are ever sent to a back end."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from types import MappingProxyType


class Api(Enum):
    """The shape of a route's bodies and events."""

    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    POOLING = auto()
    AUDIO = auto()
    TOKENIZER = auto()


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    api: Api
    methods: tuple[str, ...] = ("POST",)
    # Whether the engine runs the model for it. Only such a request is load, or a sign of health.
    computes: bool = True
    stored_response: str = ""  # the id in the path of a retrieve, a cancel and the like

    # Python 3.11 is slow to look up an enum's member, and every request asks these several times.
    stores: bool = field(init=False)  # it belongs to the Responses API
    usage_in_head: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stores", self.api is Api.RESPONSES)
        object.__setattr__(self, "usage_in_head", self.api is Api.MESSAGES)


_FIXED = MappingProxyType(
    {
        route.path: route
        for route in (
            Route("/v1/chat/completions", Api.CHAT),
            Route("/v1/completions", Api.COMPLETIONS),
            Route("/v1/responses", Api.RESPONSES),
            Route("/v1/messages", Api.MESSAGES),
            Route("/v1/messages/count_tokens", Api.TOKENIZER, computes=False),
            Route("/tokenize", Api.TOKENIZER, computes=False),
            Route("/detokenize", Api.TOKENIZER, computes=False),
            *(Route(path, Api.POOLING) for path in ("/v1/embeddings", "/pooling", "/classify")),
            *(Route(path, Api.POOLING) for path in ("/score", "/v1/score")),
            *(Route(path, Api.POOLING) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
        )
    }
)
# No `%`, and no segment that starts with a dot: nothing that a back end could resolve to another route.
_SEGMENT = r"[A-Za-z0-9_-][A-Za-z0-9_.:-]{0,255}"
_AUDIO = re.compile(rf"/v1/audio(?:/{_SEGMENT}){{1,3}}")
_STORED = re.compile(rf"/v1/responses/({_SEGMENT})(/cancel|/input_items)?")
_STORED_METHODS = MappingProxyType({None: ("GET", "DELETE"), "/cancel": ("POST",), "/input_items": ("GET",)})


def find_route(path: str) -> Route | None:
    """`path` is as the client sent it, with no escape decoded."""
    if route := _FIXED.get(path):
        return route
    if stored := _STORED.fullmatch(path):
        return Route(path, Api.RESPONSES, _STORED_METHODS[stored[2]], False, stored[1])
    if _AUDIO.fullmatch(path):
        return Route(path, Api.AUDIO, ("POST", "GET"))
    return None
