"""How each connector marks the two legs of a split request in their bodies."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from urllib.parse import urlsplit

from llmproxy.sim.bodies import Body, optional, required
from llmproxy.sim.errors import ApiError
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.streaming import new_id


@dataclass(frozen=True)
class PrefillLeg:
    # The decode server asks for the blocks by this key.
    key: str
    # The proxy learns where the blocks are from the reply.
    replies_with_params: bool = False
    # The prefill does not begin before the decode server has asked, and ends with its first token.
    waits_for_reader: bool = False
    # This number, modulo the count of ranks, picks the rank.
    room: int | None = None


@dataclass(frozen=True)
class DecodeLeg:
    key: str
    host: str
    port: int
    # None stands for whichever rank has the key.
    engine_id: str | None
    # The usage reports this as the cache hit.
    cached_tokens: int | None = None


Leg = PrefillLeg | DecodeLeg


class Connector(ABC):
    # Concurrent legs may arrive in either order, so a read waits for its prefill.
    is_concurrent = True
    default_lease_seconds: float

    def __init__(self, settings: SimSettings) -> None:
        self._role = settings.kv_role
        self.lease_seconds = settings.kv_lease_seconds or self.default_lease_seconds

    @abstractmethod
    def leg(self, body: Body) -> Leg | None:
        """Gives None for a plain request."""


class Nixl(Connector):
    """As in vLLM, a server takes either leg, whatever its role."""

    is_concurrent = False
    default_lease_seconds = 30

    def leg(self, body: Body) -> Leg | None:
        params = optional(body, "kv_transfer_params", dict) or {}
        if params.get("do_remote_prefill"):
            return DecodeLeg(
                key=required(params, "remote_request_id", str),
                host=required(params, "remote_host", str),
                port=required(params, "remote_port", int),
                engine_id=required(params, "remote_engine_id", str),
                cached_tokens=optional(params, "remote_prefill_cached_tokens", int),
            )
        if params.get("do_remote_decode"):
            return PrefillLeg(new_id("request-"), replies_with_params=True)
        return None


class Mooncake(Connector):
    default_lease_seconds = 480

    def leg(self, body: Body) -> Leg | None:
        params = optional(body, "kv_transfer_params", dict) or {}
        if params.get("do_remote_prefill"):
            self._refuse_as("producer")
            host, port = _bootstrap_address(required(params, "remote_bootstrap_addr", str))
            engine_id = required(params, "remote_engine_id", str)
            return DecodeLeg(required(params, "transfer_id", str), host, port, engine_id)
        if params.get("do_remote_decode"):
            self._refuse_as("consumer")
            return PrefillLeg(required(params, "transfer_id", str))
        return None

    def _refuse_as(self, role: str) -> None:
        """A real engine fails an assertion here, and dies."""
        if self._role == role:
            raise ApiError(500, f"A kv_{role} cannot take this leg.")


class Sglang(Connector):
    """Both legs have one body, so the server's role says which it is. A plain request is refused."""

    default_lease_seconds = 300

    def leg(self, body: Body) -> Leg | None:
        room = optional(body, "bootstrap_room", int)
        if (optional(body, "n", int) or 1) > 1:
            raise ApiError(400, "Parallel sampling (n > 1) is not supported under PD disaggregation.")
        if room is None:
            raise ApiError(400, "Invalid request: Disaggregated request received without bootstrap room id.")
        if self._role == "producer":
            return PrefillLeg(str(room), waits_for_reader=True, room=room)
        host = required(body, "bootstrap_host", str).strip("[]")
        return DecodeLeg(str(room), host, required(body, "bootstrap_port", int), engine_id=None)


def connector_for(settings: SimSettings) -> Connector | None:
    if settings.kv_connector is None:
        return None
    kinds: dict[str, type[Connector]] = {"nixl": Nixl, "mooncake": Mooncake, "sglang": Sglang}
    return kinds[settings.kv_connector](settings)


def _bootstrap_address(url: str) -> tuple[str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ApiError(400, "`remote_bootstrap_addr` must be like http://HOST:PORT.", "remote_bootstrap_addr")
