"""The inference routes: the only paths that are ever sent to a back end."""

import re
from dataclasses import dataclass
from enum import StrEnum, auto
from types import MappingProxyType

from llmproxy.protocol.version import OLDEST, Version

MODELS_PATH = "/v1/models"
RESPONSES_PATH = "/v1/responses"


class Api(StrEnum):
    """The shape of a route's bodies and events."""

    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    POOLING = auto()
    AUDIO = auto()
    OTHER = auto()  # Its prompt is not read, so it is routed by load.


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    api: Api
    methods: tuple[str, ...] = ("POST",)
    # Whether the engine runs the model for it. Only such a request is load, or a sign of health.
    computes: bool = True
    # Whether it generates text, which `stream: true` turns into events of a known shape.
    generates: bool = False
    # Whether its reply is a response that the engine may store.
    creates_response: bool = False
    stored_response: str = ""  # The id in the path of a retrieve, a cancel and the like.

    @property
    def obeys_rank_header_since(self) -> Version | None:
        """The first vLLM to run it on the rank that `X-data-parallel-rank` names, or None if we name none."""
        if not self.generates:
            return None
        return (0, 33) if self.api is Api.RESPONSES else OLDEST


_POOLING = (
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/generative_scoring",
)
_OTHER_INFERENCE = (
    "/v1/chat/completions/batch",
    "/inference/v1/generate",
    "/cohere/v2/chat",
    "/v1/systemone",
    "/v1/decisions",
)
_TOKENIZER = (
    "/tokenize",
    "/detokenize",
    "/v1/messages/count_tokens",
    "/v1/chat/completions/render",
    "/v1/completions/render",
    "/v1/messages/render",
    "/v1/chat/completions/derender",
    "/v1/completions/derender",
    "/cohere/v2/chat/render",
)
_TOKENIZER_FACTS = ("/tokenizer_info", "/inference/v1/render_fingerprint")
_ROUTES = (
    Route("/v1/chat/completions", Api.CHAT, generates=True),
    Route("/v1/completions", Api.COMPLETIONS, generates=True),
    Route("/v1/messages", Api.MESSAGES, generates=True),
    Route("/v1/responses", Api.RESPONSES, generates=True, creates_response=True),
    # These three can name a `previous_response_id`, which only its owner may use.
    Route("/v1/responses/compact", Api.RESPONSES),
    Route("/v1/responses/input_tokens", Api.RESPONSES, computes=False),
    Route("/v1/responses/render", Api.RESPONSES, computes=False),
    *(Route(path, Api.POOLING) for path in _POOLING),
    *(Route(path, Api.OTHER) for path in _OTHER_INFERENCE),
    *(Route(path, Api.OTHER, computes=False) for path in _TOKENIZER),
    *(Route(path, Api.OTHER, ("GET",), computes=False) for path in _TOKENIZER_FACTS),
)
# These are the rest of vLLM's routes. A test fails when a release has one that is in neither table.
NOT_FORWARDED = frozenset(
    (
        # The proxy answers these for the whole fleet.
        *("/v1/models", "/health", "/metrics"),
        # These describe one server, and a client cannot choose which.
        *("/health_generate", "/ping", "/ready", "/readyz", "/load", "/version", "/server_info"),
        *("/kv_event_sources", "/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"),
        # The body of the first decides which API it calls, and the second is a WebSocket.
        *("/invocations", "/v1/realtime"),
        # All that follow control a server, which is for its operator alone.
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/adapters", "/adapters/{adapter_name}"),
        *("/abort_requests", "/inference/v1/abort_requests", "/pause", "/resume", "/is_paused"),
        *("/sleep", "/wake_up", "/is_sleeping", "/release_kv_cache_memory"),
        *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"),
        *("/checkpoint/prepare", "/checkpoint/restore", "/checkpoint/status"),
        *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/get_world_size"),
        *("/start_weight_update", "/start_draft_weight_update", "/update_weights", "/finish_weight_update"),
        *("/update_weight_version", "/weight_info", "/weight_checker"),
        *("/scale_elastic_ep", "/is_scaling_elastic_ep", "/fault_tolerance/apply", "/fault_tolerance/status"),
        *("/v1/fault_tolerance/apply", "/v1/fault_tolerance/status"),
        *("/collective_rpc", "/start_profile", "/stop_profile"),
    )
)
_FIXED = MappingProxyType({route.path: route for route in _ROUTES})
# A segment has no `%` and does not start with a dot, so no back end can resolve it to another route.
_SEGMENT = r"[A-Za-z0-9_-][A-Za-z0-9_.:-]{0,255}"
_AUDIO = re.compile(rf"/v1/audio(?:/{_SEGMENT}){{1,3}}")
_STORED = re.compile(rf"/v1/responses/({_SEGMENT})(/cancel|/input_items)?")
_STORED_METHODS = MappingProxyType({None: ("GET", "DELETE"), "/cancel": ("POST",), "/input_items": ("GET",)})


def find_route(path: str) -> Route | None:
    """`path` is as the client sent it, with no escape decoded."""
    if route := _FIXED.get(path):
        return route
    if stored := _STORED.fullmatch(path):
        return Route(
            path, Api.RESPONSES, _STORED_METHODS[stored[2]], computes=False, stored_response=stored[1]
        )
    if _AUDIO.fullmatch(path):
        return Route(path, Api.AUDIO, ("POST", "GET"))
    return None
