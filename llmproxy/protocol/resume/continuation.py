"""The contract of a continuation, and what all APIs have in common.

The next server gets the ids of the original prompt, followed by those of the delivered output. Its events
are then rewritten to carry on the client's stream. Every doubt raises `NotResumable`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import orjson

from llmproxy.protocol.replies.facts import Json, Output, Usage, as_object
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.stream import parse_event
from llmproxy.protocol.replies.tally import OutputTally, tally_of
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.resume.seam import Seam, split_last_word
from llmproxy.protocol.resume.terms import Terms
from llmproxy.protocol.rewrite import edit_members

P = ParamSpec("P")
T = TypeVar("T")

MAX_OUTPUT = 4 * 2**20  # In bytes of transcript, which is about a million tokens.
CHAT_PATH = "/v1/chat/completions"
_THINK, _END_THINK = "<think>", "</think>"
_MARKER_WITHIN = 4  # A template that opens the reasoning does so in the prompt's last tokens.


class Original(Protocol):
    """The request's body, which may be too large to work on in the event loop."""

    async def apply(self, work: Callable[Concatenate[bytes, P], T], *args: P.args, **kw: P.kwargs) -> T: ...


class Server(Protocol):
    async def ask(self, path: str, body: bytes) -> Json:
        """Posts a request, and gives its reply."""


class Continuation(ABC):
    """One reply, across all its cuts."""

    def __init__(self, original: Original, terms: Terms, reader: Reader, by_text: bool) -> None:
        """`reader` read the first attempt. `by_text` is `resume.method: text`."""
        transcript = reader.transcript
        self.size = transcript.size
        self._original = original
        self._terms = terms
        self._by_text = by_text
        self._first = parse_event(transcript.first) or {}
        self.is_finished = reader.finished
        self._first_usage = reader.usage
        self._reasoning = [_unescape(transcript.reasoning)]
        self._text = [_unescape(transcript.text)]
        self._is_reasoning = bool(transcript.reasoning and not transcript.text)
        self._output_events = transcript.text_events + transcript.parsed_output_events
        self._event_count = transcript.text_events + transcript.event_count
        # `prepare` sets these for each server.
        self._prompt_tokens = 0  # 0 when only the server knows.
        self._sent_tokens = 0  # The prompt's and the output's, as the server must count them.
        self._generated = 0
        self._seam = Seam("", "", may_start_over=False)
        self._has_new_output = False

        self._read_delivered([parse_event(raw) or {} for raw in transcript.others])
        if not (transcript.is_plain or self.is_finished):
            raise not_plain_text()

    @property
    def needs_server(self) -> bool:
        """If not, `closing` is all that the stream lacks."""
        return not self.is_finished

    async def prepare(self, server: Server) -> bytes | None:
        """Gives the body that continues the reply on this server, or None if only `closing` is left."""
        terms = self._terms
        prefix, overlap = self._prefix()
        self._seam = Seam(prefix, overlap, may_start_over=self._by_text)
        self._has_new_output = False
        changes = await self._ask_for(prefix, server)
        if not overlap:
            # The text may tokenise more tightly than it was generated, but no event had less than a token.
            self._generated = max(self._generated, self._output_events)
        limit = next(iter(terms.limits.values()), None)
        if self.is_finished or (limit is not None and limit <= self._generated):
            return None
        if limit is not None:
            changes |= dict.fromkeys(terms.limits, limit - self._generated)
        if terms.min_tokens:
            changes["min_tokens"] = max(terms.min_tokens - self._generated, 0)
        return await self._original.apply(edit_members, changes)

    def forget(self) -> None:  # noqa: B027
        """Its text is needed until its stream ends, and `MAX_OUTPUT` bounds it."""

    @abstractmethod
    def splice(self, data: Json) -> bytes:
        """Gives the client's events for the server's next one."""

    @abstractmethod
    def closing(self) -> bytes:
        """The events that end the stream without a server. A reply that had not finished is at its limit."""

    def output_tally(self) -> OutputTally:
        return tally_of("".join(self._reasoning + self._text), self._output_events)

    def whole_usage(self, last: Usage | None) -> Usage | None:
        """The usage of an uncut reply. The last server counted the earlier output as prompt."""
        if last is None:
            return Usage(self._prompt_tokens, self._generated, None) if self._prompt_tokens else None
        prompt = self._prompt_tokens or max(last.prompt - self._generated, 0)
        return Usage(prompt, self._generated + last.output, last.cached and min(last.cached, prompt))

    @abstractmethod
    def _read_delivered(self, events: list[Json]) -> None:
        """Takes the events that the client has had, but for those with plain output."""

    @abstractmethod
    async def _ask_for(self, prefix: str, server: Server) -> Json:
        """Counts the tokens, and gives the changes to the body that make the server go on after `prefix`."""

    # Preparing.

    def _prefix(self) -> tuple[str, str]:
        """The text that the server is given, and the rest of what the client has."""
        text = "".join(self._text)
        if (text or "".join(self._reasoning)).endswith("\N{REPLACEMENT CHARACTER}"):
            # An engine takes this for half a character, and may then decode the prompt into its reply.
            raise NotResumable(Obstacle.NOT_PLAIN_TEXT, "the text ends in a broken character")
        if self._is_reasoning and (self._terms.has_stop or self._terms.has_thinking_budget):
            raise NotResumable(Obstacle.REASONING, "reasoning with `stop` or a budget was cut")
        return split_last_word(text) if self._terms.has_stop and not self.is_finished else (text, "")

    async def _probe_chat(self, body: bytes, server: Server) -> tuple[list[int], list[int]]:
        """Gives the ids of a chat's prompt and of its first token. This also warms the server's cache."""
        reply = await server.ask(CHAT_PATH, body)
        choices = reply.get("choices")
        first = as_object(choices[0]).get("token_ids") if isinstance(choices, list) and choices else None
        return token_ids(reply.get("prompt_token_ids")), first if isinstance(first, list) else []

    async def _by_ids(self, prompt: list[int], first: list[int], prefix: str, server: Server) -> Json:
        output = await self._with_reasoning(prompt, first, server) + prefix
        ids = await self._tokenize(output, server)
        self._prompt_tokens = len(prompt)
        self._generated = len(ids)
        self._sent_tokens = len(prompt) + len(ids)
        return {"kv_transfer_params": {"prompt_token_ids": prompt + ids}, "truncate_prompt_tokens": None}

    async def _with_reasoning(self, prompt: list[int], first: list[int], server: Server) -> str:
        """The reasoning as the model wrote it, with the markers that the engine's parser removed."""
        if not (reasoning := "".join(self._reasoning)):
            return ""
        markers = await self._tokenize(_THINK + _END_THINK, server)
        if len(markers) == 2 and first[:1] == markers[:1]:
            reasoning = _THINK + reasoning
        elif len(markers) != 2 or markers[0] not in prompt[-_MARKER_WITHIN:]:
            raise NotResumable(Obstacle.REASONING, f"the model does not open its reasoning with {_THINK}")
        return reasoning if self._is_reasoning else reasoning + _END_THINK

    async def _tokenize(self, text: str, server: Server, add_special_tokens: bool = False) -> list[int]:
        if not text:
            return []
        body: Json = {"prompt": text, "add_special_tokens": add_special_tokens}
        if self._terms.model:
            body["model"] = self._terms.model
        if self._by_text:
            body |= {"content": text, "add_special": add_special_tokens}  # These are llama.cpp's names.
        return token_ids((await server.ask("/tokenize", orjson.dumps(body))).get("tokens"))

    # Splicing.

    def _check_prompt_tokens(self, counted: object) -> None:
        """A server that ignores the ids starts the reply over, with status 200."""
        if counted != self._sent_tokens:
            raise NotResumable(Obstacle.MISMATCH, "the server did not take the token ids that it was sent")

    def _check_model(self, ours: object, theirs: object) -> None:
        if theirs != ours:
            raise NotResumable(Obstacle.OTHER_WEIGHTS, "the server answered as another model")

    def _pass(self, output: Output) -> Output:
        """Takes the server's output, and gives the client's."""
        if not any(output):
            return output
        if not self._has_new_output and bool(output.reasoning) != self._is_reasoning:
            raise NotResumable(Obstacle.REASONING, "the server disagrees on whether the reasoning has ended")
        self._has_new_output = True
        self._is_reasoning = not output.text
        if output.reasoning:
            self._reasoning.append(output.reasoning)
            self._grow(output.reasoning)
        text = self._keep(self._seam.take(output.text))
        self._output_events += bool(text or output.reasoning)
        return Output(text, output.reasoning)

    def _end_text(self) -> str:
        return self._keep(self._seam.end())

    def _keep(self, text: str) -> str:
        if text:
            self._text.append(text)
            self._grow(text)
        return text

    def _grow(self, text: str) -> None:
        self.size += len(text)
        if self.size > MAX_OUTPUT:
            raise NotResumable(Obstacle.MEMORY, "the reply has grown too long to keep")


def chat_probe(body: bytes) -> bytes:
    """Turns a chat request into one for its prompt's ids. `/tokenize` ignores members that templates use."""
    removed = dict.fromkeys(("stream_options", "min_tokens", "max_completion_tokens"))
    return edit_members(body, {**removed, "stream": False, "max_tokens": 1, "return_token_ids": True})


def token_ids(value: object) -> list[int]:
    if not (isinstance(value, list) and value and set(map(type, value)) == {int}):
        advice = "for llama.cpp and older servers, see resume.method"
        raise NotResumable(Obstacle.UNSUPPORTED, f"the server gave no token ids; {advice}")
    return value


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (str(data.get("type")).encode(), orjson.dumps(data))


def not_plain_text() -> NotResumable:
    return NotResumable(Obstacle.NOT_PLAIN_TEXT, "the reply has more in it than text")


def tool_call_begun() -> NotResumable:
    return NotResumable(Obstacle.TOOL_CALL, "a tool call had begun")


def _unescape(text: bytearray) -> str:
    try:
        return str(orjson.loads(b'"%b"' % bytes(text)))
    except orjson.JSONDecodeError:
        raise NotResumable(Obstacle.NOT_PLAIN_TEXT, "the text is not valid Unicode") from None
