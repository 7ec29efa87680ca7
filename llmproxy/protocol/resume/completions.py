"""Continues OpenAI's chat completions and text completions."""

from abc import abstractmethod

import orjson

from llmproxy.protocol.replies.completions import reasoning_in
from llmproxy.protocol.replies.facts import Json, Output, Usage, as_count, as_object
from llmproxy.protocol.resume.continuation import (
    Continuation,
    Server,
    chat_probe,
    not_plain_text,
    tool_call_begun,
)
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle

_DONE = b"data: [DONE]\n\n"
_IDENTITY = ("id", "object", "created", "model")
_OF_THE_PROMPT = ("prompt_token_ids", "prompt_text")


class _Chunks(Continuation):
    """What the two have in common: each event is a chunk with one choice."""

    _has_usage = False  # The client has had the chunk with the final usage.

    @property
    def needs_server(self) -> bool:
        return not self.is_finished or (self._lacks_usage and self._is_plain)

    def splice(self, data: Json) -> bytes:
        self._check_model(self._first.get("model"), data.get("model"))
        usage = as_object(data.get("usage"))
        choices = data.get("choices")
        chunk = {name: value for name, value in data.items() if name not in _OF_THE_PROMPT}
        chunk |= self._identity()
        if isinstance(choices, list) and choices:
            choice = self._splice_choice(as_object(choices[0]), usage)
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
        if self._lacks_usage and (usage := self.whole_usage(None)):
            events += _event({**self._identity(), "choices": [], "usage": _usage_object(usage)})
        return events + _DONE

    @property
    def _lacks_usage(self) -> bool:
        return self._terms.wants_usage and not self._has_usage

    def _read_delivered(self, events: list[Json]) -> None:
        self._is_plain = True  # Otherwise its tokens cannot be counted.
        for data in events:
            choices = data.get("choices")
            choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
            delta = as_object(choice.get("delta"))
            self._has_usage |= bool(data.get("usage")) and not choice
            if delta.get("tool_calls") or delta.get("function_call"):
                self._is_plain = False
                if not self.is_finished:
                    raise tool_call_begun()
            elif choice.get("finish_reason"):
                self._keep(str(choice.get("text") or delta.get("content") or ""))
                self._output_events += 1
            elif not data.get("usage"):
                raise not_plain_text()

    @abstractmethod
    def _splice_choice(self, choice: Json, usage: Json) -> Json | None:
        """None when there is nothing in it for the client."""

    @abstractmethod
    def _empty_output(self) -> Json: ...

    def _identity(self) -> Json:
        return {name: self._first[name] for name in _IDENTITY if name in self._first}

    def _whole_usage_object(self, usage: Json) -> Json:
        details = as_object(usage.get("prompt_tokens_details"))
        prompt, output = (as_count(usage.get(f"{name}_tokens")) or 0 for name in ("prompt", "completion"))
        whole = self.whole_usage(Usage(prompt, output, as_count(details.get("cached_tokens"))))
        assert whole is not None
        corrected = usage | _usage_object(whole)
        if whole.cached is not None:
            corrected["prompt_tokens_details"] = details | {"cached_tokens": whole.cached}
        return corrected


class ChatContinuation(_Chunks):
    _has_tool_call = False

    async def _ask_for(self, prefix: str, server: Server) -> Json:
        if self._has_tool_call and not self.is_finished:
            raise tool_call_begun()
        if self._by_text:
            return await self._by_final_message(prefix, server)
        prompt, first = await self._probe_chat(await self._original.apply(chat_probe), server)
        # The first chunk then counts the prompt's tokens, which shows whether the ids were taken.
        options = {"include_usage": True, "continuous_usage_stats": True}
        return await self._by_ids(prompt, first, prefix, server) | {"stream_options": options}

    async def _by_final_message(self, prefix: str, server: Server) -> Json:
        if any(self._reasoning):
            raise NotResumable(Obstacle.REASONING, "reasoning cannot be continued with resume.method: text")
        self._generated = len(await self._tokenize(prefix, server))
        if not prefix:
            return {}
        messages = await self._original.apply(_messages_ending_in, prefix)
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    def _splice_choice(self, choice: Json, usage: Json) -> Json | None:
        if not (self._by_text or self._has_new_output):
            self._check_prompt_tokens(usage.get("prompt_tokens"))
        delta = {name: value for name, value in as_object(choice.get("delta")).items() if name != "role"}
        text = self._pass(Output(str(delta.get("content") or ""), reasoning_in(delta))).text
        self._has_tool_call |= bool(delta.get("tool_calls") or delta.get("function_call"))
        if choice.get("finish_reason") or self._has_tool_call:
            text += self._end_text()
        if text or delta.get("content"):
            delta["content"] = text
        if any(delta.values()) or any(map(choice.get, ("finish_reason", "logprobs", "token_ids"))):
            return choice | {"delta": delta}
        return None

    def _empty_output(self) -> Json:
        return {"delta": {"content": ""}}


class CompletionsContinuation(_Chunks):
    """The prompt is the client's own text, so the output is simply added to it."""

    _prefix_length = 0

    async def _ask_for(self, prefix: str, server: Server) -> Json:
        prompt, special = self._terms.prompt, self._terms.add_special_tokens
        self._prefix_length = len(prefix)
        if isinstance(prompt, list):
            ids = await self._tokenize(prefix, server)
            self._prompt_tokens, self._generated = len(prompt), len(ids)
            return {"prompt": prompt + ids}
        self._prompt_tokens = len(await self._tokenize(prompt, server, special))
        both = len(await self._tokenize(prompt + prefix, server, special))
        self._generated = max(both - self._prompt_tokens, 0)
        return {"prompt": prompt + prefix}

    def _splice_choice(self, choice: Json, usage: Json) -> Json | None:
        text = self._pass(Output(str(choice.get("text") or ""))).text
        if choice.get("finish_reason"):
            text += self._end_text()
        spliced = choice | {"text": text}
        if choice.get("prompt_token_ids"):
            spliced["prompt_token_ids"] = None
        logprobs = as_object(choice.get("logprobs"))
        if isinstance(offsets := logprobs.get("text_offset"), list):
            shifted = [self._prefix_length + (as_count(offset) or 0) for offset in offsets]
            spliced["logprobs"] = logprobs | {"text_offset": shifted}
        return spliced if text or logprobs or any(map(choice.get, ("finish_reason", "token_ids"))) else None

    def _empty_output(self) -> Json:
        return {"text": ""}


def _messages_ending_in(body: bytes, text: str) -> list[Json]:
    messages: list[Json] = orjson.loads(body)["messages"]
    if as_object(messages[-1]).get("role") == "assistant":
        raise NotResumable(Obstacle.PARAMETER, "the request itself ends in a message of the assistant")
    return [*messages, {"role": "assistant", "content": text}]


def _usage_object(usage: Usage) -> Json:
    total = usage.prompt + usage.output
    return {"prompt_tokens": usage.prompt, "total_tokens": total, "completion_tokens": usage.output}


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(chunk)
