"""The connectors. Each gives the members that a leg changes in the client's body; None removes one."""

import secrets
from typing import NamedTuple, Protocol
from uuid import uuid4

from llmproxy.protocol.replies.facts import Json, as_object
from llmproxy.protocol.routes import Api
from llmproxy.protocol.split.terms import Terms

Members = dict[str, object]

# Rooms stay below this, so that they fit SGLang's 64-bit integers when it counts on from one for a batch.
_ROOMS = 2**62


class NoBlocks(Exception):
    """The prefill server names nothing that a decode server could read. The text says what is missing."""


class Unsuitable(Exception):
    """Nothing is wrong with the server, but the connector cannot hand this request over."""


class Peer(NamedTuple):
    """A prefill server, as its decode server must be told of it."""

    host: str  # An IPv6 address is in brackets.
    bootstrap_port: int
    rank: int | None  # None unless it is known to have several, and to run this request on the one named.


class Pair(NamedTuple):
    prefill: Members
    decode: Members
    rank: int | None  # The prefill leg must run on this one.


class Nixl:
    """The legs run in turn: the prefill's reply names the blocks for the decode server to read."""

    def prefill_members(self, api: Api, terms: Terms) -> Members:
        parameters = {"do_remote_decode": True, "do_remote_prefill": False}
        return {**_one_token(api, terms), "kv_transfer_params": parameters}

    def decode_members(self, reply: Json) -> Members:
        """The parameters differ between vLLM's versions, so they pass unread."""
        if not (parameters := as_object(reply.get("kv_transfer_params"))):
            raise NoBlocks("its reply has no kv_transfer_params")
        return {"kv_transfer_params": parameters}


class Concurrent(Protocol):
    """Both legs start at once, and the engines find each other by what they were both given."""

    directory: str  # The page on the bootstrap port that `pair` needs, or empty.
    prefill_waits: bool  # The prefill does not begin before the decode server has asked for it.

    def pair(self, api: Api, terms: Terms, peer: Peer, directory: Json) -> Pair:
        """Gives another pair at each call. It may raise `NoBlocks` or `Unsuitable`."""
        ...

    def check_reply(self, reply: Json) -> None:
        """Raises `Unsuitable` if the prefill's reply shows that the decode server would wait in vain."""


class Mooncake:
    directory = "/query"
    prefill_waits = False

    def pair(self, api: Api, terms: Terms, peer: Peer, directory: Json) -> Pair:
        engines = {
            int(rank): engine
            for rank, entry in directory.items()
            if rank.isdecimal() and len(rank) < 10 and (engine := as_object(entry).get("engine_id"))
        }
        if api is Api.RESPONSES and len(engines) > 1 and peer.rank is None:
            raise Unsuitable("that server has several ranks, and only vLLM 0.33 and later pin Responses")
        rank = min(engines, default=0) if peer.rank is None else peer.rank
        if rank not in engines:
            raise NoBlocks(f"its bootstrap server lists no engine for rank {rank}")
        transfer_id = f"xfer-{uuid4()}"
        sends = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": transfer_id}
        reads = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": transfer_id,
            "remote_bootstrap_addr": f"http://{peer.host}:{peer.bootstrap_port}",
            "remote_engine_id": engines[rank],
        }
        return Pair(
            {**_one_token(api, terms), "kv_transfer_params": sends}, {"kv_transfer_params": reads}, rank
        )

    def check_reply(self, reply: Json) -> None:
        """This connector sends its blocks only for a request that ran into its limit of one token."""
        choices = reply.get("choices")
        choice = as_object(choices[0]) if type(choices) is list and choices else {}
        if choice.get("finish_reason") == "stop" or reply.get("stop_reason") == "end_turn":
            raise Unsuitable("the reply ended with its first token, so no blocks were kept")


class Sglang:
    directory = ""
    prefill_waits = True

    def pair(self, api: Api, terms: Terms, peer: Peer, directory: Json) -> Pair:
        """The room also picks the rank of a prefill server that has several."""
        members: Members = {
            "bootstrap_host": peer.host,
            "bootstrap_port": peer.bootstrap_port,
            "bootstrap_room": secrets.randbelow(_ROOMS),
        }
        return Pair(members, members, None)

    def check_reply(self, reply: Json) -> None:
        """It answers only once it has sent its blocks."""


def _one_token(api: Api, terms: Terms) -> Members:
    """vLLM refuses `stream_options` without a stream, and a `min_tokens` above the limit."""
    members: Members = {"stream": False, "stream_options": None, "min_tokens": None}
    members["max_output_tokens" if api is Api.RESPONSES else "max_tokens"] = 1
    if terms.has_completion_limit:
        members["max_completion_tokens"] = 1
    if terms.may_be_stored:
        members["store"] = False  # vLLM never drops a stored response, and nobody would ask for this one.
    return members
