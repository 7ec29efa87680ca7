"""Each process's part in operating the gateway as one.

It runs in every worker and replica, also where there is no admin listener, because the process that has one
asks all others about their requests, and its drains and registrations must take effect in all.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from pydantic import TypeAdapter

from llmproxy.admin import fleet
from llmproxy.admin.drains import Drains
from llmproxy.admin.failures import Failures
from llmproxy.admin.fleet_view import FleetView
from llmproxy.admin.history import History, Tally
from llmproxy.admin.inquiry import Inquiries
from llmproxy.admin.registrations import Registrations
from llmproxy.admin.requests_view import RequestsView
from llmproxy.admission.queue import WaitQueue
from llmproxy.config.schema import Config
from llmproxy.fleet.pool import Pool
from llmproxy.relay.server import Gateway
from llmproxy.state.deployment import Deployment
from llmproxy.tasks import Tasks
from llmproxy.telemetry.printable import printable
from llmproxy.telemetry.recorder import Recorder

_LONGEST_PROBLEM = 2000
_MEMBERS_TRIED = 8
_TALLIES = TypeAdapter(list[Tally])


class Operations:
    def __init__(
        self, deployment: Deployment, gateway: Gateway, recorder: Recorder, queue: WaitQueue
    ) -> None:
        self.pools: Mapping[str, Pool] = {}
        self._group = deployment.group
        self._gateway = gateway
        self._recorder = recorder
        self._tasks = Tasks()
        inquiries = Inquiries(deployment)
        failures = Failures()
        self.history = History(lambda: (endpoint for _, endpoint in fleet.members(self.pools.values())))
        self.fleet = FleetView(inquiries, queue, self.history, self._problems, gateway)
        self.requests = RequestsView(inquiries, recorder.recent, failures)
        self.drains = Drains(deployment.tables["drains"], inquiries)
        self.registrations = Registrations(deployment.tables["registrations"], inquiries)
        recorder.on_end += (self.history.add, failures.add)
        self._group.listen("admin.tally", lambda _, data: self.history.merge(Tally.model_validate_json(data)))
        self._group.answer("admin.past", self._give_past)

    def configure(self, config: Config, pools: Mapping[str, Pool]) -> None:
        self.pools = pools
        self.fleet.pools = pools
        self.drains.configure(pools)
        self.registrations.configure(pools)

    async def start(self) -> None:
        self._tasks.keep_running(self._sample_forever)
        self._tasks.start(self._fetch_past())
        for entries in (self.drains.entries, self.registrations.entries):
            self._tasks.keep_running(partial(entries.review_forever, self._knows_the_fleet))

    async def close(self) -> None:
        await self._tasks.close()
        await self._tell_tally(self.history.end_step())  # The others keep what we served in our last moments.

    def _knows_the_fleet(self) -> bool:
        """A process that shuts down empties its pools, which must not make their drains lapse."""
        return self._gateway.ready.is_set() and not self._gateway.draining

    def _problems(self) -> list[str]:
        """Gives what is wrong with this process as a whole, in sentences."""
        problems = []
        if error := self._recorder.counts.reload_error:
            problems.append(
                "The last reload was rejected, so the old config is still in force, with all of its keys: "
                + printable(error[:_LONGEST_PROBLEM])
            )
        if lockout := self._gateway.keyring.lockout:
            problems.append(lockout)
        return problems

    async def _sample_forever(self) -> None:
        while True:
            await self.history.until_step_is_over()
            await self._tell_tally(self.history.end_step())

    async def _tell_tally(self, tally: Tally) -> None:
        if tally.requests and self._group.buses:
            await self._group.tell("admin.tally", tally.model_dump_json().encode())

    async def _give_past(self, _: bytes) -> bytes:
        return _TALLIES.dump_json(self.history.past(), exclude_defaults=True)

    async def _fetch_past(self) -> None:
        """One that has just started itself has no past to give, so a few are tried in turn."""
        for member in self._group.others[:_MEMBERS_TRIED]:
            answers = await self._group.ask("admin.past", members=[member])
            with suppress(ValueError):
                if past := _TALLIES.validate_json(answers.by_member.get(member, b"")):
                    self.history.adopt_past(past)
                    return
