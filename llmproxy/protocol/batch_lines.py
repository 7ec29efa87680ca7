"""The lines of a batch job's input and results, in OpenAI's and Anthropic's formats."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_intdigest

from llmproxy.protocol.body import load_object
from llmproxy.protocol.coercion import as_integer
from llmproxy.protocol.errors import Refused, error_body, quoted
from llmproxy.protocol.json_size import has_too_many_values
from llmproxy.protocol.prompt import read_prompt
from llmproxy.protocol.replies.facts import as_object
from llmproxy.protocol.routes import Api

MAX_LINES = 200_000
MAX_FILE = 2**30
MESSAGES = "/v1/messages"
ENDPOINTS = {
    "/v1/chat/completions": Api.CHAT,
    "/v1/completions": Api.COMPLETIONS,
    "/v1/embeddings": Api.POOLING,
    "/v1/responses": Api.RESPONSES,
    MESSAGES: Api.MESSAGES,
}
_MAX_CUSTOM_ID = 512
_UNRUN_SIZE = 200  # The result of a line that never ran has fewer bytes than this, beside its `custom_id`.
# A result is one whole reply.
_DROPPED_MEMBERS = ("stream", "stream_options", "background")
# A prompt is sorted by these of its blocks. A block's hash covers all that is before it.
_SORTED_BY = (0, 1, 2, 3, 4, 6, 8, 11, 14, 18, 22, 27, 32, 40, 50, 64, 96, 128, 256)
# JSON allows these in a string, but Python's `splitlines` would cut a result at them.
_LINE_BREAKS = re.compile(b"\xe2\x80[\xa8\xa9]|\xc2\x85")


class Survey(NamedTuple):
    """What validating and ordering need to know of a line."""

    custom_id: str
    sort_key: bytes  # Lines whose prompts begin alike have keys that do.


class LineResult(NamedTuple):
    text: bytes  # It ends in a line feed.
    kind: str  # `succeeded`, `errored`, `canceled` or `expired`
    tokens: tuple[int, int, int, int] = (0, 0, 0, 0)  # input, cached, output and reasoning


def is_blank(line: bytes) -> bool:
    return not line.removeprefix(BOM_UTF8).strip()


def survey(line: bytes, endpoint: str) -> Survey:
    """Raises `Refused` if the line is not valid."""
    custom_id, body = _parse(line, endpoint)
    blocks = read_prompt(body, ENDPOINTS[endpoint], len(line)).blocks
    model = xxh3_64_intdigest(name.encode()) if isinstance(name := body.get("model"), str) else 0
    hashes = (model, *(blocks[at] for at in _SORTED_BY if at < len(blocks)))
    return Survey(custom_id, b"".join((each >> 40).to_bytes(3) for each in hashes))


def request_of(line: bytes, endpoint: str) -> tuple[str, bytearray]:
    """Gives the `custom_id` and the body to send."""
    custom_id, body = _parse(line, endpoint)
    for name in _DROPPED_MEMBERS:
        body.pop(name, None)
    try:
        return custom_id, bytearray(orjson.dumps(body))
    except orjson.JSONEncodeError:
        raise Refused(400, "invalid_json_line", "The line is nested too deeply.") from None


def custom_id_of(line: bytes, endpoint: str) -> str:
    return _parse(line, endpoint)[0]


def lines_of_message_batch(body: bytes) -> bytes:
    """Turns the body of Anthropic's request into an input file. Raises `Refused`."""
    requests = load_object(body).get("requests")
    if not isinstance(requests, list) or not 0 < len(requests) <= MAX_LINES:
        raise Refused(400, "invalid_body", f"`requests` must be a list of 1 to {MAX_LINES} requests.")
    lines: dict[str, bytes] = {}
    for number, request in enumerate(map(as_object, requests)):
        try:
            if not isinstance(params := request.get("params"), dict):
                raise Refused(400, "invalid_body", "`params` must be an object.")
            if (custom_id := _custom_id(request)) in lines:
                raise repeated(custom_id)
            lines[custom_id] = orjson.dumps({"custom_id": custom_id, "body": params})
        except (Refused, orjson.JSONEncodeError) as error:
            raise Refused(400, "invalid_body", f"requests.{number}: {error}") from None
    return b"\n".join(lines.values())


def repeated(custom_id: str) -> Refused:
    return Refused(400, "duplicate_custom_id", f"The `custom_id` {quoted(custom_id)} was used before.")


def result_of(reply: bytes, status: int, custom_id: str, request_id: str, is_anthropic: bool) -> LineResult:
    try:
        body = orjson.Fragment(orjson.dumps(parsed := orjson.loads(reply)))
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        text = quoted(reply[:200].decode(errors="replace"))
        error = Refused(status if status >= 400 else 502, "invalid_reply", f"The reply is not JSON: {text}")
        return result_of(error_body(error), error.status, custom_id, request_id, is_anthropic)
    fields, kind = as_object(parsed), "succeeded" if status < 300 else "errored"
    if not is_anthropic:
        response = {"status_code": status, "request_id": request_id, "body": body}
        text_of_line = _openai_line(custom_id, request_id, response, None)
    elif status < 300:
        text_of_line = _line({"custom_id": custom_id, "result": {"type": kind, "message": body}})
    else:
        message = str(as_object(fields.get("error")).get("message") or f"The status was {status}.")
        body = orjson.Fragment(error_body(Refused(status, "", message), anthropic=True))
        text_of_line = _line({"custom_id": custom_id, "result": {"type": kind, "error": body}})
    return LineResult(text_of_line, kind, _tokens(as_object(fields.get("usage"))))


def result_of_unrun(custom_id: str, request_id: str, has_expired: bool, is_anthropic: bool) -> LineResult:
    kind, word = ("expired", "expired") if has_expired else ("canceled", "cancelled")
    if is_anthropic:
        return LineResult(_line({"custom_id": custom_id, "result": {"type": kind}}), kind)
    error = {"code": f"batch_{word}", "message": f"The batch was {word} before this request had a reply."}
    return LineResult(_openai_line(custom_id, request_id, None, error), kind)


def room_for_unrun(lines: int, input_size: int) -> int:
    """Gives the bytes that the results of so many lines take at most if none of them runs, for ASCII ids."""
    return lines * _UNRUN_SIZE + min(lines * _MAX_CUSTOM_ID, input_size)


def _parse(line: bytes, endpoint: str) -> tuple[str, dict[str, Any]]:
    if line.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise Refused(400, "invalid_encoding", "The file is in UTF-16. Save it as UTF-8.")
    if has_too_many_values(line):
        raise Refused(400, "line_too_large", "The line has too many JSON values.")
    try:
        fields = orjson.loads(line.removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        message = f"The line is not one JSON object in UTF-8: {error.msg}, at column {error.colno}."
        raise Refused(400, "invalid_json_line", message) from None
    if not isinstance(fields, dict):
        raise Refused(400, "invalid_json_line", "The line must be a JSON object.")
    custom_id = _custom_id(fields)
    if fields.get("method", "POST") not in ("POST", "post"):
        raise Refused(400, "invalid_method", "`method` must be POST.")
    if fields.get("url", endpoint) != endpoint:
        raise Refused(400, "mismatched_url", f"`url` must be the batch's endpoint, {endpoint}.")
    if not isinstance(body := fields.get("body"), dict):
        raise Refused(400, "invalid_body", "`body` must be an object.")
    return custom_id, body


def _custom_id(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _MAX_CUSTOM_ID:
        message = f"`custom_id` must be a string of 1 to {_MAX_CUSTOM_ID} characters."
        raise Refused(400, "invalid_custom_id", message)
    return custom_id


def _tokens(usage: dict[str, Any]) -> tuple[int, int, int, int]:
    def count(value: object) -> int:
        return min(max(as_integer(value) or 0, 0), 2**32)

    inputs = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    outputs = as_object(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    return (
        count(usage.get("prompt_tokens") or usage.get("input_tokens")),
        count(inputs.get("cached_tokens")),
        count(usage.get("completion_tokens") or usage.get("output_tokens")),
        count(outputs.get("reasoning_tokens")),
    )


def _openai_line(custom_id: str, request_id: str, response: object, error: object) -> bytes:
    name = f"batch_req_{request_id.replace('-', '')}"
    return _line({"id": name, "custom_id": custom_id, "response": response, "error": error})


def _line(fields: dict[str, Any]) -> bytes:
    text = orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)
    return text if text.isascii() else _LINE_BREAKS.sub(lambda it: b"\\u%04x" % ord(it[0].decode()), text)
