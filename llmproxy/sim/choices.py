"""Writes the replies that have `choices`: chat completions, text completions and streamed transcriptions.

All the choices of one request come from one generation, so they have one text and cost the time of one.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass

from llmproxy.sim.bodies import Body
from llmproxy.sim.errors import GenerationError, TransferError
from llmproxy.sim.generation import Delta, Generation
from llmproxy.sim.streaming import DONE, data_event, new_id
from llmproxy.sim.tokens import token_ids


@dataclass(frozen=True)
class ReplyOptions:
    include_usage: bool = False
    continuous_usage: bool = False
    return_token_ids: bool = False


class ChoicesReply(ABC):
    id_prefix: str
    whole_object: str
    event_object: str

    def __init__(self, generation: Generation, prompts: list[bytes], options: ReplyOptions) -> None:
        """`prompts` has the prompt of each choice."""
        self._generation = generation
        self._prompts = prompts
        self._options = options
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.event_object,
            "created": int(time.time()),
            "model": generation.model,
        }

    def whole(self) -> Body:
        choices = [self._whole_choice(index) for index in range(len(self._prompts))]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._final_usage(),
            "kv_transfer_params": self._generation.transfer_params,
        }

    async def events(self, tokens_per_event: int) -> AsyncIterator[bytes]:
        opened = False
        try:
            async for delta in self._generation.deltas(tokens_per_event):
                events = b"" if opened else self._opening()
                for index in range(len(self._prompts)):
                    events += self._event(self._delta_choice(index, delta, not opened), delta.tokens_so_far)
                opened = True
                yield events
        except GenerationError as error:
            opening = self._opening() if isinstance(error, TransferError) else b""
            yield opening + data_event(error.openai_body()) + DONE
            return
        closing = b"" if opened else self._opening()
        if self._options.include_usage:
            closing += data_event({**self._head, "choices": [], "usage": self._final_usage()})
        yield closing + DONE

    @abstractmethod
    def _whole_choice(self, index: int) -> Body: ...

    @abstractmethod
    def _delta_choice(self, index: int, delta: Delta, is_first: bool) -> Body: ...

    def _opening(self) -> bytes:
        """Gives the events that go out together with the first token."""
        return b""

    def _event(self, choice: Body, output_tokens: int, **fields: object) -> bytes:
        if self._options.continuous_usage:
            fields["usage"] = self._usage(output_tokens)
        return data_event({**self._head, "choices": [choice], **fields})

    def _choice(self, index: int, tokens: bytes, finish_reason: str | None, /, **content: object) -> Body:
        return {
            "index": index,
            **content,
            "logprobs": None,
            "finish_reason": finish_reason,
            "token_ids": self._ids(tokens),
        }

    def _ids(self, text: bytes) -> tuple[int, ...] | None:
        return token_ids(text) if self._options.return_token_ids else None

    def _usage(self, output_tokens: int) -> Body:
        prompt_tokens = self._generation.sequence.prompt_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "completion_tokens": output_tokens,
        }

    def _final_usage(self) -> Body:
        sequence = self._generation.sequence
        usage = self._usage(sequence.output_tokens * len(self._prompts))
        return {**usage, "prompt_tokens_details": {"cached_tokens": sequence.cached_tokens}}


class ChatReply(ChoicesReply):
    """The prompt's ids come beside the choices, and a stream opens with the role."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def whole(self) -> Body:
        return {**super().whole(), "prompt_token_ids": self._ids(self._prompts[0])}

    def _whole_choice(self, index: int) -> Body:
        generation = self._generation
        message = {"role": "assistant", "content": generation.text}
        return self._choice(index, generation.tokens, generation.finish_reason, message=message)

    def _delta_choice(self, index: int, delta: Delta, is_first: bool) -> Body:
        return self._choice(index, delta.tokens, delta.finish_reason, delta={"content": delta.text})

    def _opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(
            self._event({"index": index, **role}, 0, prompt_token_ids=self._ids(prompt))
            for index, prompt in enumerate(self._prompts)
        )


class TextReply(ChoicesReply):
    """The prompt's ids come inside each choice, and in a stream only with its first token."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    event_object = "text_completion"

    def _whole_choice(self, index: int) -> Body:
        generation = self._generation
        everything = Delta(generation.tokens, generation.sequence.output_tokens, generation.finish_reason)
        return self._delta_choice(index, everything, is_first=True)

    def _delta_choice(self, index: int, delta: Delta, is_first: bool) -> Body:
        choice = self._choice(index, delta.tokens, delta.finish_reason, text=delta.text)
        return {**choice, "prompt_token_ids": self._ids(self._prompts[index]) if is_first else None}


class TranscriptionReply(ChatReply):
    id_prefix = "transcribe-"
    event_object = "transcription.chunk"

    def _opening(self) -> bytes:
        return b""
