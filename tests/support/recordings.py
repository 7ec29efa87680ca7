"""Replies of real servers, as curl printed them. Some have their chunks' framing, and some do not."""

import re
from pathlib import Path
from typing import NamedTuple

from llmproxy.protocol.routes import Api

RECORDINGS = Path(__file__).parent.parent / "recordings"
PATHS = {
    Api.CHAT: "/v1/chat/completions",
    Api.COMPLETIONS: "/v1/completions",
    Api.MESSAGES: "/v1/messages",
    Api.RESPONSES: "/v1/responses",
}


class Recording(NamedTuple):
    status: int
    body: bytes
    is_broken: bool  # The connection broke where the body ends.

    async def __call__(self, received):
        """Plays it as a back end's script."""
        if b"data: " not in self.body[:100]:
            await received.reply(self.body, self.status)
            return
        await received.start_stream()
        await received.send(self.body)
        if self.is_broken:
            received.close()
        else:
            await received.end_stream()


def api_of(name):
    return next((api for api in PATHS if api in name), Api.CHAT)


def recorded(name):
    head, body = re.split(rb"\r?\n\r?\n", (RECORDINGS / f"{name}.http").read_bytes(), maxsplit=1)
    if body.endswith(b"0\r\n\r\n"):
        body = b"".join(body.split(b"\r\n")[1::2])
    # A comment in a recording is a note of what was left out, or of how it ended.
    return Recording(
        int(head.split()[1]), re.sub(rb"(?m)^\n?: .*\n*", b"", body), b": connection broken" in body
    )
