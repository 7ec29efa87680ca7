"""What all calls use, and a reload leaves in place."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from llmproxy.admission.ticket import Ticket
from llmproxy.conversations import Conversations
from llmproxy.dispatch.background import Background
from llmproxy.dispatch.calibration import Calibration
from llmproxy.protocol.batch_calls import BatchAnswer, BatchQuestion
from llmproxy.sessions import Sessions
from llmproxy.storage import Storage
from llmproxy.telemetry.recorder import Recorder
from llmproxy.tenants.accounts import Accounts

CatchUp = Callable[[], Awaitable[None]]


class BatchJobs(Protocol):
    async def answer(self, headers: Mapping[str, str], question: BatchQuestion) -> BatchAnswer:
        """Raises `Refused`."""

    def progress(self) -> list[dict[str, Any]]:
        """Describes the jobs that run in this process."""


class Services:
    batches: BatchJobs  # It is set later, because it is itself a client of the dispatcher.

    def __init__(self, sessions: Sessions, accounts: Accounts, recorder: Recorder, storage: Storage) -> None:
        self.storage = storage
        self.conversations = Conversations(storage)
        self.sessions = sessions
        self.accounts = accounts
        self.recorder = recorder
        self.calibration = Calibration(sessions.clock)
        self.background = Background(recorder.counts.add_tokens)
        # With workers, a client's next request can overtake the news that its last one has ended. This waits
        # for all news that the workers have sent. It is None in one process.
        self.catch_up: CatchUp | None = None
        # While traffic is recorded, it is given each request that has ended, if its model was known.
        self.on_close: Callable[[Ticket], None] | None = None
