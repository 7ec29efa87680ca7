"""Reads OpenAI's chat completions and text completions."""

from llmproxy.protocol.replies.facts import Json, Kind, Output, as_object, read_error
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.tally import tally_of

_PLAIN_MEMBERS = ("role", "content", "reasoning", "reasoning_content")


class CompletionsReader(Reader):
    text_member = b"text"

    def read_body(self, body: Json) -> None:
        super().read_body(body)
        for choice in _choices(body):
            self._read_finish(choice)
        if not self.usage:
            self._body_output = tally_of(body.get("choices"))

    def text_of(self, data: Json) -> str | None:
        output = None if data.get("usage") else self.output_of(data)
        return output.text if output and not output.reasoning else None

    def output_of(self, data: Json) -> Output | None:
        choices = _choices(data)
        if len(choices) != 1 or choices[0].get("finish_reason"):
            return None
        return self._plain_output(choices[0])

    def _read_event(self, data: Json) -> Kind:
        if "choices" not in data:
            return super()._read_event(data)
        if not self.id:
            self._read_id(data)
        self._read_usage(data.get("usage"))
        for choice in _choices(data):
            self._read_finish(choice)
            if not self.failed and self._has_content(choice):
                self.has_output = True
                self._parsed_output.add(choice.get("delta") or choice.get("text"))
            elif _hides_a_token(choice):
                self._parsed_output.add(None)
        return Kind.CONTENT if self.has_output or self.finished else Kind.PRELUDE

    def _read_finish(self, choice: Json) -> None:
        reason = choice.get("finish_reason")
        if reason in ("abort", "error"):
            self.aborted = True
            if reason == "error":
                self.error = read_error("The engine ended the request with an error.")
        elif reason:
            self.finished = True
            self.choices_at_limit += reason == "length"

    def _has_content(self, choice: Json) -> bool:
        return bool(choice.get("text") or choice.get("token_ids") or choice.get("delta"))

    def _plain_output(self, choice: Json) -> Output | None:
        text = choice.get("text")
        return Output(text) if isinstance(text, str) else None


class ChatReader(CompletionsReader):
    text_member = b"content"

    def _has_content(self, choice: Json) -> bool:
        delta = as_object(choice.get("delta"))
        return any(value for name, value in delta.items() if name != "role") or bool(
            choice.get("token_ids") or choice.get("text")
        )

    def _plain_output(self, choice: Json) -> Output | None:
        delta = as_object(choice.get("delta"))
        for name, value in delta.items():
            if value and not (name in _PLAIN_MEMBERS and type(value) is str):
                return None
        return Output(delta.get("content") or "", reasoning_in(delta))


def reasoning_in(delta: Json) -> str:
    """Engines differ on this member's name, and some send both."""
    reasoning = delta.get("reasoning") or delta.get("reasoning_content")
    return reasoning if isinstance(reasoning, str) else ""


def _hides_a_token(choice: Json) -> bool:
    """The token that ends a reply has no text, and neither has one that is only a part of a character."""
    if reason := choice.get("finish_reason"):
        return reason in ("stop", "tool_calls")
    return choice.get("text") == "" or choice.get("delta") in ({}, {"content": ""})


def _choices(data: Json) -> list[Json]:
    choices = data.get("choices")
    return [as_object(choice) for choice in choices] if type(choices) is list else []
