"""How a cut stream is continued on another server. There is a continuation for each API, with no I/O."""

from types import MappingProxyType

from llmproxy.protocol.resume.completions import ChatContinuation, CompletionsContinuation
from llmproxy.protocol.resume.continuation import Continuation
from llmproxy.protocol.resume.messages import MessagesContinuation
from llmproxy.protocol.resume.responses import ResponsesContinuation
from llmproxy.protocol.routes import Api

CONTINUATIONS: MappingProxyType[Api, type[Continuation]] = MappingProxyType(
    {
        Api.CHAT: ChatContinuation,
        Api.COMPLETIONS: CompletionsContinuation,
        Api.MESSAGES: MessagesContinuation,
        Api.RESPONSES: ResponsesContinuation,
    }
)
