"""Finds the request that makes a server go on from a reply's output, and proves it by its prompt's text."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from llmproxy.protocol.replies.facts import Json, Output
from llmproxy.protocol.resume.conversations import Conversation, Original, Rendering
from llmproxy.protocol.resume.obstacles import IDS_FLAG, NotResumable, Obstacle
from llmproxy.protocol.resume.server import Server, Tokenizer, Traits, added_to
from llmproxy.protocol.resume.terms import Terms
from llmproxy.protocol.rewrite import edit_members

_THINK, _END_THINK = "<think>", "</think>"
_MARKER_WITHIN = 4  # A template that opens the reasoning does so in the prompt's last tokens.


class Said(NamedTuple):
    """The output that a server is to go on from."""

    reasoning: str
    text: str
    is_reasoning: bool

    @property
    def open_part(self) -> str:
        """The part that the model was writing."""
        return self.reasoning if self.is_reasoning else self.text


class Start(NamedTuple):
    """Where a server takes a reply up. The counts are of tokens."""

    prompt: int = 0
    output: int = 0  # The earlier output that the server is given as prompt.
    reasoning: int = 0  # This is a part of `output`.
    given: str = ""  # What the server's prompt has of the open part.
    length: int = 0  # Of the server's whole prompt, if that was seen.
    ends_reasoning: bool = False  # The model's next token closes its reasoning.
    may_repeat: bool = False  # Some builds of llama.cpp stream the message that they were given.
    body_with: Callable[[Json], Awaitable[bytes]] | None = None  # None if the output is at its limit.


class Starter(ABC):
    @abstractmethod
    async def find(self, said: Said, limit: int | None, server: Server, traits: Traits) -> Start:
        """With a `limit` of 0 it only counts the tokens."""


class TextStarter(Starter):
    """A text completion's prompt is the client's own, so the output is simply added to it."""

    def __init__(self, original: Original, terms: Terms) -> None:
        self._original = original
        self._terms = terms

    async def find(self, said: Said, limit: int | None, server: Server, traits: Traits) -> Start:
        prompt, special = self._terms.prompt, self._terms.add_special_tokens
        tokenizer = Tokenizer(server, self._terms.model)
        longer: str | list[int]
        if isinstance(prompt, list):
            longer = prompt + await tokenizer.encode(said.text)
            if await tokenizer.text_added(prompt, longer) != said.text:
                raise _other_prompt()
            before, after = len(prompt), len(longer)
        else:
            longer = prompt + said.text
            before = len(await tokenizer.encode(prompt, special))
            after = len(await tokenizer.encode(longer, special))
        start = Start(before, max(after - before, 0), given=said.text)
        if limit is not None and limit <= start.output:
            return start
        return start._replace(
            body_with=lambda changes: self._original.apply(edit_members, changes | {"prompt": longer})
        )


class ConversationStarter(Starter):
    """Sends token ids where the server takes them, and otherwise an unfinished last message."""

    def __init__(self, conversation: Conversation, model: str) -> None:
        self._conversation = conversation
        self._model = model

    async def find(self, said: Said, limit: int | None, server: Server, traits: Traits) -> Start:
        if said.is_reasoning and traits.takes_ids is False and limit != 0:
            # Templates close the reasoning of a last message. Refusing here spares the server a prefill.
            raise _needs_ids("it was cut inside its reasoning")
        tokenizer = Tokenizer(server, self._model)
        prompt = await self._conversation.first_prompt(server)
        markers = await tokenizer.encode(_THINK + _END_THINK) if said.reasoning else []
        closed_part = _closed_part(said, prompt, markers)
        ids = await tokenizer.encode(closed_part + said.open_part)
        if limit is not None and limit <= len(ids):
            return Start(prompt.length, len(ids), _count_reasoning(ids, markers), said.open_part)

        for changes, final in _ways(said, prompt, ids, traits):
            trial = await self._try(server, changes, final)
            added = trial and await _text_added(prompt, trial, tokenizer)
            given = None if added is None else added_to(closed_part, added)
            if trial and given is not None and _differs_only_in_last_space(given, said.open_part):
                if given != said.open_part:
                    ids = await tokenizer.encode(closed_part + given)
                return Start(
                    prompt.length,
                    len(ids),
                    _count_reasoning(ids, markers),
                    given,
                    trial.length,
                    ends_reasoning=said.is_reasoning and trial.first[:1] == markers[1:],
                    may_repeat=not prompt.ids,
                    body_with=partial(self._body, changes, final),
                )
        if prompt.ids and traits.takes_ids is False:
            raise _needs_ids("the chat template does not continue a message as the model wrote it")
        raise _other_prompt()

    async def _try(self, server: Server, changes: Json, final: Output | None) -> Rendering | None:
        try:
            return await self._conversation.render(server, changes, final)
        except NotResumable as refusal:
            if refusal.obstacle is not Obstacle.UNSUPPORTED:
                raise
            return None  # Some models' renderers refuse to continue a message.

    async def _body(self, way: Json, final: Output | None, changes: Json) -> bytes:
        return await self._conversation.body(way | changes, final)


def _ways(said: Said, prompt: Rendering, ids: list[int], traits: Traits) -> list[tuple[Json, Output | None]]:
    """Lists the changes and the last message of each request that might do, the most exact first."""
    ways: list[tuple[Json, Output | None]] = []
    if prompt.ids and traits.takes_ids is not False:
        by_ids = {"prompt_token_ids": prompt.ids + ids}
        ways.append(({"kv_transfer_params": by_ids, "truncate_prompt_tokens": None}, None))
    if not said.is_reasoning:
        is_blank = not (said.reasoning or said.text.strip())
        ways.append(({}, None if is_blank else Output(said.text, said.reasoning)))
    return ways


def _closed_part(said: Said, prompt: Rendering, markers: list[int]) -> str:
    """Gives what the model wrote before the open part, with the markers that the engine's parser removed."""
    if not said.reasoning:
        return ""
    if len(markers) == 2 and prompt.first[:1] == markers[:1]:
        opening = _THINK
    elif len(markers) == 2 and markers[0] in prompt.ids[-_MARKER_WITHIN:]:
        opening = ""
    else:
        raise NotResumable(Obstacle.REASONING, f"the model does not open its reasoning with {_THINK}")
    return opening if said.is_reasoning else opening + said.reasoning + _END_THINK


def _count_reasoning(ids: list[int], markers: list[int]) -> int:
    if not markers:
        return 0
    end = ids.index(markers[1]) if markers[1] in ids else len(ids)
    return end - (ids[:1] == markers[:1])


async def _text_added(prompt: Rendering, trial: Rendering, tokenizer: Tokenizer) -> str | None:
    if prompt.ids:
        return await tokenizer.text_added(prompt.ids, trial.ids) if trial.ids else None
    return added_to(prompt.text, trial.text)


def _differs_only_in_last_space(given: str, wanted: str) -> bool:
    """A template may trim a message, or put its own blank line after the reasoning. `Seam` mends both."""
    if wanted.startswith(given):
        return not wanted[len(given) :].strip()
    return given.isspace() and given.startswith(wanted)


def _needs_ids(cause: str) -> NotResumable:
    return NotResumable(Obstacle.NEEDS_FLAG, f"{cause}, so the servers need {IDS_FLAG}")


def _other_prompt() -> NotResumable:
    return NotResumable(Obstacle.MISMATCH, "the server cannot be given exactly the prompt and the output")
