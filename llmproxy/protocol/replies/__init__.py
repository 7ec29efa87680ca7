"""What a back end's bytes mean. There is a reader for each API, and none does any I/O.

Every fact comes from parsed structure. Replies echo clients' text and metadata, so a search of the
bytes could be made to find anything.
"""

from types import MappingProxyType

from llmproxy.protocol.replies.completions import ChatReader, CompletionsReader
from llmproxy.protocol.replies.messages import MessagesReader
from llmproxy.protocol.replies.other import OtherReader
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.responses import ResponsesReader
from llmproxy.protocol.routes import Api

_READERS = MappingProxyType(
    {
        Api.CHAT: ChatReader,
        Api.COMPLETIONS: CompletionsReader,
        Api.MESSAGES: MessagesReader,
        Api.RESPONSES: ResponsesReader,
    }
)


def reader_for(api: Api) -> Reader:
    return _READERS.get(api, OtherReader)()
