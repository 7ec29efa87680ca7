"""Continues OpenAI's chat completions and text completions."""

from abc import abstractmethod

import orjson

from llmproxy.protocol.replies.completions import reasoning_in
from llmproxy.protocol.replies.facts import Json, Output, Usage, as_count, as_object
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.resume.continuation import USAGE_IN_EVERY_CHUNK, Continuation, not_plain_text
from llmproxy.protocol.resume.conversations import ChatConversation, Original
from llmproxy.protocol.resume.start import ConversationStarter, Starter, TextStarter
from llmproxy.protocol.routes import Api

_DONE = b"data: [DONE]\n\n"
_IDENTITY = ("id", "object", "created", "model")
_OF_THE_PROMPT = ("prompt_token_ids", "prompt_text")


class _Chunks(Continuation):
    """What the two have in common: each event is a chunk with one choice."""

    _has_usage = False  # The client has had the chunk with the final usage.

    @property
    def needs_server(self) -> bool:
        """A server can count the tokens of a finished reply, unless its parser has rewritten a tool call."""
        return not self.is_finished or (self._lacks_usage and not self._has_tool_call)

    def splice(self, data: Json) -> bytes:
        self._check_model(self._first.get("model"), data.get("model"))
        usage = as_object(data.get("usage"))
        choices = data.get("choices")
        chunk = {name: value for name, value in data.items() if name not in _OF_THE_PROMPT}
        chunk |= self._identity()
        if isinstance(choices, list) and choices:
            choice = self._splice_choice(as_object(choices[0]))
            if choice is None:
                return b""
            self.is_finished |= bool(choice.get("finish_reason"))
            chunk["choices"] = [choice]
            is_wanted = self._terms.wants_usage_in_every_chunk
        else:
            is_wanted = self._has_usage = self._terms.wants_usage
            if not is_wanted:
                return b""
        if usage and is_wanted:
            chunk["usage"] = self._whole_usage_object(usage)
        elif usage:
            del chunk["usage"]
        return _event(chunk)

    def closing(self) -> bytes:
        events = b""
        if not self.is_finished:
            choice = {"index": 0, **self._empty_output(), "logprobs": None, "finish_reason": "length"}
            events += _event({**self._identity(), "choices": [choice]})
        if self._lacks_usage and not self._has_new_output and (usage := self.whole_usage(None)):
            counts = _usage_object(usage)
            if self._start.reasoning:
                counts["completion_tokens_details"] = self._whole_output_details({})
            events += _event({**self._identity(), "choices": [], "usage": counts})
        return events + _DONE

    @property
    def _lacks_usage(self) -> bool:
        return self._terms.wants_usage and not self._has_usage

    def _read_delivered(self, events: list[Json]) -> None:
        for data in events:
            choices = data.get("choices")
            choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
            delta = as_object(choice.get("delta"))
            self._has_usage |= bool(data.get("usage")) and not choice
            if delta.get("tool_calls") or delta.get("function_call"):
                self._has_tool_call = True
            elif choice.get("finish_reason"):
                self._keep(Output(str(choice.get("text") or delta.get("content") or ""), reasoning_in(delta)))
                self._output_events += 1
            elif not data.get("usage"):
                raise not_plain_text()

    @abstractmethod
    def _splice_choice(self, choice: Json) -> Json | None:
        """None when there is nothing in it for the client."""

    @abstractmethod
    def _empty_output(self) -> Json: ...

    def _is_wanted_without_text(self, choice: Json, written: Output) -> bool:
        """The client has had the tokens of the text that is written again."""
        is_repeated = any(written) or self._seam.awaits_overlap
        has_tokens = bool(choice.get("logprobs") or choice.get("token_ids"))
        return bool(choice.get("finish_reason")) or (has_tokens and not is_repeated)

    def _identity(self) -> Json:
        return {name: self._first[name] for name in _IDENTITY if name in self._first}

    def _whole_usage_object(self, usage: Json) -> Json:
        whole = self.whole_usage(Usage(0, as_count(usage.get("completion_tokens")) or 0, None))
        assert whole is not None
        corrected = usage | _usage_object(whole)
        if details := as_object(usage.get("prompt_tokens_details")):
            corrected["prompt_tokens_details"] = self._whole_prompt_details(details, "created_cache_tokens")
        if details := as_object(usage.get("completion_tokens_details")):
            corrected["completion_tokens_details"] = self._whole_output_details(details)
        return corrected


class ChatContinuation(_Chunks):
    api = Api.CHAT
    _changes = USAGE_IN_EVERY_CHUNK

    def splice(self, data: Json) -> bytes:
        self._check_prompt_length(data)
        return super().splice(data)

    def _new_starter(self, original: Original, reader: Reader) -> Starter:
        return ConversationStarter(ChatConversation(original), self._terms.model)

    def _splice_choice(self, choice: Json) -> Json | None:
        delta = {name: value for name, value in as_object(choice.get("delta")).items() if name != "role"}
        has_call = bool(delta.get("tool_calls") or delta.get("function_call"))
        written = Output(str(delta.get("content") or ""), reasoning_in(delta))
        output = self._pass(written, is_last=has_call or bool(choice.get("finish_reason")))
        self._has_tool_call |= has_call
        if output.text != written.text:
            delta["content"] = output.text
        if output.reasoning != written.reasoning:
            delta |= {name: output.reasoning for name in ("reasoning", "reasoning_content") if name in delta}
        is_wanted = any(delta.values()) or self._is_wanted_without_text(choice, written)
        return choice | {"delta": delta} if is_wanted else None

    def _empty_output(self) -> Json:
        return {"delta": {"content": ""}}


class CompletionsContinuation(_Chunks):
    api = Api.COMPLETIONS

    def _new_starter(self, original: Original, reader: Reader) -> Starter:
        return TextStarter(original, self._terms)

    def _splice_choice(self, choice: Json) -> Json | None:
        written = Output(str(choice.get("text") or ""))
        text = self._pass(written, is_last=bool(choice.get("finish_reason"))).text
        spliced = choice | {"text": text}
        if choice.get("prompt_token_ids"):
            spliced["prompt_token_ids"] = None
        logprobs = as_object(choice.get("logprobs"))
        if isinstance(offsets := logprobs.get("text_offset"), list):
            shifted = [len(self._start.given) + (as_count(offset) or 0) for offset in offsets]
            spliced["logprobs"] = logprobs | {"text_offset": shifted}
        return spliced if text or self._is_wanted_without_text(choice, written) else None

    def _empty_output(self) -> Json:
        return {"text": ""}


def _usage_object(usage: Usage) -> Json:
    total = usage.prompt + usage.output
    return {"prompt_tokens": usage.prompt, "total_tokens": total, "completion_tokens": usage.output}


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(chunk)
