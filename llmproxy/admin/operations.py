"""What the admin API shows and changes.

It runs in every replica, also where there is no admin listener, because the replica that has one asks all
others about their requests, and its drains and registrations must take effect in all.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from llmproxy.admin import fleet
from llmproxy.admin.drains import Drains
from llmproxy.admin.fleet_view import FleetView
from llmproxy.admin.history import History, Tally
from llmproxy.admin.inquiry import Inquiries
from llmproxy.admin.keys import Keys
from llmproxy.admin.registrations import Registrations
from llmproxy.admin.requests_view import RequestsView
from llmproxy.admission.queue import WaitQueue
from llmproxy.cluster.replica import Replica
from llmproxy.cluster.tables import Table
from llmproxy.config.schema import Config
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.fleet.pool import Pool
from llmproxy.folder.data_folder import DataFolder
from llmproxy.tasks import Tasks
from llmproxy.telemetry.printable import printable
from llmproxy.telemetry.recorder import Recorder
from llmproxy.waiting import move_on_after

_LONGEST_PROBLEM = 2000
_MEMBERS_TRIED = 8
_LAST_TALLY_TIMEOUT = 1.0
_TALLIES = TypeAdapter(list[Tally])


class Operations:
    """This replica's part in the views, the history, the drains and the registrations."""

    def __init__(
        self,
        replica: Replica | None,
        folder: DataFolder | None,
        keys: Keys,
        dispatcher: Dispatcher,
        recorder: Recorder,
        queue: WaitQueue,
    ) -> None:
        self.pools: Mapping[str, Pool] = {}
        self.keys = keys
        self.problem_sources: list[
            Callable[[], str]
        ] = []  # Each gives a sentence, or nothing if all is well.
        self._replica = replica
        self._folder = folder
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._tasks = Tasks()
        inquiries = Inquiries(replica)
        self.history = History(lambda: (endpoint for _, endpoint in fleet.members(self.pools.values())))
        self.fleet = FleetView(inquiries, queue, self.history, self._problems, dispatcher)
        self.requests = RequestsView(inquiries, recorder)
        home = replica or folder
        self.drains = Drains(home.tables["drains"] if home else Table(), inquiries)
        self.registrations = Registrations(home.tables["registrations"] if home else Table(), inquiries)
        recorder.on_end += (self.history.add, self.requests.add)
        if replica:
            replica.group.listen("admin.tally", self._receive_tally)
            replica.group.answer("admin.past", self._give_past)

    def configure(self, config: Config, pools: Mapping[str, Pool]) -> None:
        self.pools = pools
        self.fleet.pools = pools
        self.drains.configure(pools)
        self.registrations.configure(pools)

    async def start(self) -> None:
        self._tasks.keep_running(self._sample_forever)
        if self._replica:
            self._tasks.start(self._fetch_past(self._replica))
        for entries in (self.drains.entries, self.registrations.entries):
            self._tasks.keep_running(partial(entries.review_forever, self._knows_the_fleet))

    async def close(self) -> None:
        await self._tasks.close()
        # The others keep what we served in our last moments, unless the store hangs.
        async with move_on_after(_LAST_TALLY_TIMEOUT):
            await self._tell_tally(self.history.end_step())

    def with_unsaved(self, answer: dict[str, Any]) -> dict[str, Any]:
        """Makes the answer to a change say so, if the data folder is its home and has not taken it."""
        if self._folder and not self._replica and self._folder.tables.has_unsaved:
            return answer | {"partial": self._folder.database.problem or None}
        return answer

    def _knows_the_fleet(self) -> bool:
        """A replica that shuts down empties its pools, which must not make their drains lapse."""
        return self._dispatcher.ready.is_set() and not self._dispatcher.is_draining

    def _problems(self) -> list[str]:
        """Gives what is wrong with this replica as a whole, in sentences."""
        problems = []
        if error := self._recorder.counts.reload_error:
            problems.append(
                "The last reload was rejected, so the old config is still in force, with all of its keys: "
                + printable(error[:_LONGEST_PROBLEM])
            )
        if lockout := self._dispatcher.keyring.lockout:
            problems.append(lockout)
        if self._folder and (problem := self._folder.database.problem):
            problems.append(problem)
        if self._replica and (problem := self._replica.records.problem):
            problems.append(problem)
        problems += filter(None, (source() for source in self.problem_sources))
        return problems + self.keys.problems()

    async def _sample_forever(self) -> None:
        while True:
            await self.history.until_step_is_over()
            await self._tell_tally(self.history.end_step())

    async def _tell_tally(self, tally: Tally) -> None:
        if tally.requests and self._replica:
            await self._replica.group.tell("admin.tally", tally.model_dump_json().encode())

    def _receive_tally(self, data: bytes) -> None:
        self.history.merge(Tally.model_validate_json(data))

    async def _give_past(self, _: bytes) -> bytes:
        return _TALLIES.dump_json(self.history.past(), exclude_defaults=True)

    async def _fetch_past(self, replica: Replica) -> None:
        """Takes over the history of another replica. One that is new has none, so a few are tried."""
        for member in list(replica.members)[:_MEMBERS_TRIED]:
            answers = await replica.group.ask("admin.past", members=[member])
            with suppress(ValueError):
                if past := _TALLIES.validate_json(answers.by_member.get(member, b"")):
                    self.history.adopt_past(past)
                    return
