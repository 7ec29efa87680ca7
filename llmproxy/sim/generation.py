"""One request's passage through the engine, as its handler awaits it."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from llmproxy.sim.bodies import Body
from llmproxy.sim.errors import EngineDeadError, GenerationError, TransferError
from llmproxy.sim.rank import Rank
from llmproxy.sim.sequence import Ending, Sequence
from llmproxy.sim.tokens import STOP, TOKEN_BYTES
from llmproxy.sim.transfer.connectors import Leg


class Delta(NamedTuple):
    """What one event carries."""

    tokens: bytes
    tokens_so_far: int
    # Only the last delta has a finish reason.
    finish_reason: str | None

    @property
    def text(self) -> str:
        return _text(self.tokens)


class Generation:
    def __init__(self, model: str, sequence: Sequence, rank: Rank) -> None:
        self.model = model
        self.sequence = sequence
        self.rank = rank
        # The engine never gets a request that has a refusal.
        self.refusal: GenerationError | None = None
        self.leg: Leg | None = None
        # A decode leg's transfer waits for this.
        self.allocated = asyncio.Event()
        # The reply to a prefill leg carries these.
        self.transfer_params: Body | None = None
        self._progress = asyncio.Event()
        sequence.notify = self._progress.set

    @property
    def tokens(self) -> bytes:
        return self._tokens(0, self.sequence.output_tokens)

    @property
    def text(self) -> str:
        return _text(self.tokens)

    @property
    def finish_reason(self) -> str:
        if self.sequence.ending is not Ending.COMPLETED:
            return "abort"
        return "stop" if self.sequence.stops else "length"

    @property
    def aborted_before_first_token(self) -> bool:
        return self.sequence.ending is Ending.ABORTED and not self.sequence.output_tokens

    async def deltas(self, tokens_per_event: int) -> AsyncIterator[Delta]:
        """Raises `GenerationError` if the request fails.

        As in vLLM, an abort ends the reply with an empty delta, or with none if no token came before it.
        """
        sequence = self.sequence
        sent = 0
        while sent < sequence.output_tokens or not sequence.finished:
            if sent == sequence.output_tokens:
                await self._until_progress()
                continue
            start = sent
            sent = min(sent + tokens_per_event, sequence.output_tokens) if sent else 1
            is_last = sent == sequence.max_tokens
            yield Delta(self._tokens(start, sent), sent, self.finish_reason if is_last else None)
            if is_last:
                return
        self._check_engine()
        if not self.aborted_before_first_token:
            yield Delta(b"", sent, self.finish_reason)

    async def wait(self) -> None:
        """Raises `GenerationError` if the request fails."""
        while not self.sequence.finished:
            await self._until_progress()
        self._check_engine()

    async def _until_progress(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    def _check_engine(self) -> None:
        if self.refusal:
            raise self.refusal
        if self.sequence.ending is Ending.TRANSFER_FAILED:
            raise TransferError
        if self.sequence.ending is Ending.KILLED:
            raise EngineDeadError

    def _tokens(self, start: int, end: int) -> bytes:
        return self.sequence.reply[start * TOKEN_BYTES : end * TOKEN_BYTES]


def _text(tokens: bytes) -> str:
    return tokens.removesuffix(STOP).decode()
