"""Reads the routes without a reader of their own: pooling, audio, Cohere's chat, batches and raw tokens."""

from collections.abc import Mapping

from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import Json, Kind, Usage, as_count, as_object
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.tally import tally_of

_MAX_AUDIO_SECONDS = 10**6


class OtherReader(Reader):
    """Reads any other API's reply for an abort and the usage, and measures its output if it has no usage."""

    def read_head(self, fields: Mapping[bytes, bytes]) -> None:
        """vLLM sends embeddings in the format `bytes` with all else in a header."""
        if metadata := fields.get(b"metadata"):
            self._read_usage(as_object(parse_object(metadata)).get("usage"))

    def read_body(self, body: Json) -> None:
        super().read_body(body)
        self._read_abort(body)
        if not self.usage:
            self._read_usage(body.get("meta"))
        if not self.usage:
            self._body_output = tally_of(body.get("choices") or body)
            seconds = _amount(as_object(body.get("usage")).get("seconds") or body.get("duration"))
            self.audio_seconds = min(seconds or 0, _MAX_AUDIO_SECONDS)

    def _read_event(self, data: Json) -> Kind:
        self._read_abort(data)
        if self.aborted:
            return Kind.FAILURE
        delta = data.get("delta")
        self._read_usage(as_object(delta).get("usage"))
        if delta and data.get("type") != "message-start":
            self._parsed_output.add(delta)
        for choice in _choices(data):
            ids = choice.get("token_ids")
            if type(ids) is list:
                self._parsed_output.add_tokens(len(ids))
            elif output := choice.get("delta") or choice.get("text"):
                self._parsed_output.add(output)
        return super()._read_event(data)

    def _read_abort(self, data: Json) -> None:
        self.aborted |= any(choice.get("finish_reason") == "abort" for choice in _choices(data))

    def _read_usage(self, usage: object) -> None:
        given = as_object(usage)
        billed = as_object(given.get("billed_units"))  # These are Cohere's names.
        text, images = _amount(billed.get("input_tokens")), _amount(billed.get("image_tokens"))
        if text is not None or images is not None:
            output = _amount(billed.get("output_tokens")) or 0
            self.usage = Usage((text or 0) + (images or 0), output, _amount(given.get("cached_tokens")))
        elif given.keys() == {"total_tokens"} and (total := as_count(given["total_tokens"])) is not None:
            self.usage = Usage(total, 0, None)  # Rerankers in Jina's style give no more.
        else:
            super()._read_usage(usage)


def _choices(data: Json) -> list[Json]:
    choices = data.get("choices")
    return [as_object(choice) for choice in choices] if type(choices) is list else []


def _amount(value: object) -> int | None:
    """Cohere's counts are floats, and some servers give a duration as a string."""
    try:
        return as_count(round(float(value))) if isinstance(value, int | float | str) else None
    except (ValueError, OverflowError):
        return None
