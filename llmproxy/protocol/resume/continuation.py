"""The contract of a continuation, and what all APIs have in common.

The next server is given a prompt whose text is the original prompt, followed by the delivered output. Its
events are then rewritten to carry on the client's stream. Every doubt raises `NotResumable`.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import orjson

from llmproxy.protocol.replies.facts import Json, Output, Usage, as_count, as_object
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.stream import parse_event
from llmproxy.protocol.replies.tally import OutputTally, tally_of
from llmproxy.protocol.resume.conversations import Original
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.resume.seam import Seam, back_up
from llmproxy.protocol.resume.server import Server, Traits, ask_for_traits
from llmproxy.protocol.resume.start import Said, Start, Starter
from llmproxy.protocol.resume.terms import Terms
from llmproxy.protocol.routes import Api

MAX_OUTPUT = 4 * 2**20  # In bytes of transcript, which is about a million tokens.
# With these, a chat's first chunk counts the prompt's tokens, and every later one the output's.
USAGE_IN_EVERY_CHUNK: Json = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


class Continuation(ABC):
    """One reply, across all its cuts."""

    api: ClassVar[Api]  # The next server is asked in this API.
    path: ClassVar[str] = ""  # It is empty for the client's own route.
    _changes: ClassVar[Json] = {}  # The request that continues the reply always has these.

    def __init__(self, original: Original, terms: Terms, reader: Reader) -> None:
        """`reader` read the first attempt."""
        transcript = reader.transcript
        self.size = transcript.size
        self.is_finished = reader.finished
        self._terms = terms
        self._starter = self._new_starter(original, reader)
        self._first = parse_event(transcript.first) or {}
        self._reasoning = [_unescape(transcript.reasoning)]
        self._text = [_unescape(transcript.text)]
        self._is_reasoning = bool(transcript.reasoning and not transcript.text)
        self._is_plain = transcript.is_plain
        self._has_tool_call = False
        self._output_events = transcript.text_events + transcript.parsed_output_events
        self._event_count = transcript.text_events + transcript.event_count
        # `prepare` sets these for each server.
        self._traits = Traits()
        self._start = Start()
        self._starts_in_reasoning = False
        self._seam = Seam("", "")
        self._has_new_output = False

        self._read_delivered([parse_event(raw) or {} for raw in transcript.others])
        self._check_delivered()

    @property
    def needs_server(self) -> bool:
        """If not, `closing` is all that the stream lacks."""
        return not self.is_finished

    async def prepare(self, server: Server) -> bytes | None:
        """Gives the body that continues the reply on this server, or None if only `closing` is left."""
        terms = self._terms
        self._check_delivered()
        self._traits, self._start, self._has_new_output = Traits(), Start(), False
        limit = next(iter(terms.limits.values()), None)
        if self.is_finished or (limit is not None and limit <= self._output_events):
            limit = 0
        if not self.is_finished:
            self._traits = await ask_for_traits(server, terms.model, terms.cache_salt)
        if limit != 0:
            terms.check_penalties(self._traits.penalties)
        said = self._said()
        self._starts_in_reasoning = said.is_reasoning
        if terms.stops and limit != 0:
            rest = back_up(said.open_part, terms.stops)
            said = said._replace(reasoning=rest) if said.is_reasoning else said._replace(text=rest)
        self._start = start = await self._starter.find(said, limit, server, self._traits)
        self.expect_stream()
        if not self._seam.awaits_overlap:
            # The text may tokenise more tightly than it was generated, but no event had less than a token.
            self._start = start = start._replace(output=max(start.output, self._output_events))
        if start.body_with is None or (limit is not None and limit <= start.output):
            self._seam = Seam("", "")
            return None
        changes = dict(self._changes)
        if limit is not None:
            changes |= dict.fromkeys(terms.limits, limit - start.output)
        if terms.min_tokens:
            changes["min_tokens"] = max(terms.min_tokens - start.output, 0)
        return await start.body_with(changes)

    def expect_stream(self) -> None:
        """Makes ready for a reply to the prepared body, which may be sent again until one delivers."""
        self._seam = Seam(self._start.given, self._said().open_part, self._start.may_repeat)
        self._has_new_output = False

    def forget(self) -> None:  # noqa: B027
        """Its text is needed until its stream ends, and `MAX_OUTPUT` bounds it."""

    @abstractmethod
    def splice(self, data: Json) -> bytes:
        """Gives the client's events for the server's next one."""

    @abstractmethod
    def closing(self) -> bytes:
        """Gives the events that the stream still lacks. A reply that had not finished is at its limit."""

    def output_tally(self) -> OutputTally:
        return tally_of("".join(self._reasoning + self._text), self._output_events)

    def whole_usage(self, last: Usage | None) -> Usage | None:
        """The usage of an uncut reply. The last server counted the earlier output as prompt."""
        prompt, earlier = self._start.prompt, self._start.output
        if last is None:
            return Usage(prompt, earlier, None) if prompt else None
        return Usage(prompt, earlier + last.output, last.cached and min(last.cached, prompt))

    @abstractmethod
    def _new_starter(self, original: Original, reader: Reader) -> Starter: ...

    @abstractmethod
    def _read_delivered(self, events: list[Json]) -> None:
        """Takes the events that the client has had, but for those with plain output."""

    # Preparing.

    def _said(self) -> Said:
        return Said("".join(self._reasoning), "".join(self._text), self._is_reasoning)

    def _check_delivered(self) -> None:
        if self.is_finished:
            return
        if self._has_tool_call:
            raise NotResumable(Obstacle.TOOL_CALL, "a tool call had begun")
        if not self._is_plain:
            raise not_plain_text()
        if self._said().open_part.endswith("\N{REPLACEMENT CHARACTER}"):
            # An engine takes this for half a character, and may then decode the prompt into its reply.
            raise NotResumable(Obstacle.NOT_PLAIN_TEXT, "the text ends in a broken character")
        if self._is_reasoning and self._terms.has_thinking_budget:
            raise NotResumable(Obstacle.REASONING, "reasoning with a budget was cut")

    # Splicing.

    def _check_model(self, ours: object, theirs: object) -> None:
        if theirs != ours:
            raise NotResumable(Obstacle.OTHER_WEIGHTS, "the server answered as another model")

    def _check_prompt_length(self, chunk: Json) -> None:
        """An endpoint may be a balancer, and then the stream need not come from the server that was tried."""
        if as_object(chunk.get("usage")).get("prompt_tokens") not in (None, self._start.length):
            raise NotResumable(Obstacle.MISMATCH, "the server made another prompt than in its trial")

    def _pass(self, output: Output, *, is_last: bool = False) -> Output:
        """Takes the server's output, and gives the client's. After the last, nothing is withheld."""
        text, reasoning = output
        if any(output) and not self._has_new_output:
            if bool(reasoning) != self._is_reasoning and not self._start.ends_reasoning:
                raise NotResumable(Obstacle.REASONING, "the server disagrees on whether reasoning has ended")
            self._has_new_output = True
        if self._is_reasoning:
            reasoning = self._seam.take(reasoning) + (self._seam.end() if text or is_last else "")
        else:
            text = self._seam.take(text) + (self._seam.end() if reasoning or is_last else "")
            self._is_plain &= not (reasoning and any(self._text))
        if text or reasoning:
            self._is_reasoning = not text
            self._output_events += 1
            self._keep(Output(text, reasoning))
        return Output(text, reasoning)

    def _keep(self, output: Output) -> None:
        if output.text:
            self._text.append(output.text)
        if output.reasoning:
            self._reasoning.append(output.reasoning)
        self._grow(len(output.text) + len(output.reasoning))

    def _grow(self, size: int) -> None:
        self.size += size
        if self.size > MAX_OUTPUT:
            raise NotResumable(Obstacle.MEMORY, "the reply has grown too long to keep")

    def _whole_prompt_details(self, details: Json, written: str) -> Json:
        """Keeps the counts of cached tokens, read and `written`, within the client's own prompt."""
        whole, left = dict(details), self._start.prompt
        for name in ("cached_tokens", written):
            if count := as_count(details.get(name)):
                whole[name] = min(count, left)
                left -= whole[name]
        return whole

    def _whole_output_details(self, details: Json) -> Json:
        # After a prompt that has closed its reasoning, vLLM 0.32 counts the text as reasoning.
        later = (as_count(details.get("reasoning_tokens")) or 0) if self._starts_in_reasoning else 0
        return details | {"reasoning_tokens": self._start.reasoning + later}


def named_event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (str(data.get("type")).encode(), orjson.dumps(data))


def not_plain_text() -> NotResumable:
    return NotResumable(Obstacle.NOT_PLAIN_TEXT, "the reply has more in it than text")


def _unescape(text: bytearray) -> str:
    try:
        return str(orjson.loads(b'"%b"' % bytes(text)))
    except orjson.JSONDecodeError:
        raise NotResumable(Obstacle.NOT_PLAIN_TEXT, "the text is not valid Unicode") from None
