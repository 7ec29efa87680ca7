"""The parts of the gateway that live as long as the process."""

from collections.abc import Callable

from llmproxy.clock import RunningClock
from llmproxy.dispatch.background import Background
from llmproxy.dispatch.calibration import Calibration
from llmproxy.dispatch.keyring import Keyring
from llmproxy.protocol.replies.last_token import TokenTexts
from llmproxy.relay.intake import Intake
from llmproxy.relay.pacing import Pacer
from llmproxy.relay.parser_pool import Workers
from llmproxy.relay.resume.buffers import Spare
from llmproxy.relay.watchdog import Watchdog
from llmproxy.state.sessions import Sessions
from llmproxy.telemetry.records import RequestRecord
from llmproxy.tenants.accounts import Accounts


class Shared:
    """What all calls use, and a reload leaves in place."""

    def __init__(
        self,
        sessions: Sessions,
        accounts: Accounts,
        clock: RunningClock,
        count_tokens: Callable[[RequestRecord], None],
    ) -> None:
        self.sessions = sessions
        self.accounts = accounts
        self.clock = clock
        self.keyring = Keyring()
        self.calibration = Calibration()
        self.background = Background(count_tokens)
        self.workers = Workers()
        self.watchdog = Watchdog(clock)
        self.pacer = Pacer()
        self.intake = Intake(self.watchdog)
        self.spare = Spare(self.intake, self.workers)
        self.token_texts = TokenTexts()
