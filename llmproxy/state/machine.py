"""What only the workers of one machine and their supervisor have in common."""

from llmproxy.state.bus import serial_of, supervisor_of
from llmproxy.state.group import Group
from llmproxy.state.local_bus import LocalBus
from llmproxy.state.tables import Tables


class Machine:
    """The supervisor hears and answers, but is not among the group's `others`."""

    def __init__(self, bus: LocalBus) -> None:
        self.bus = bus
        self.supervisor = supervisor_of(bus.member)
        self.is_supervisor = bus.member == self.supervisor
        self.group = Group("machine", bus.member, [bus], is_listed=not self.is_supervisor)
        self.tables = Tables(self.group, keeper=None if self.is_supervisor else self.supervisor)
        # The supervisor writes it. `leader` is the worker that does what only one may, such as discovery.
        self.status = self.tables["status"]

    @property
    def is_leader(self) -> bool:
        """A leader stays one for as long as it lives."""
        return self.status.values.get("leader") == self.bus.member

    @property
    def elders(self) -> list[str]:
        """The workers that were started before this one, the oldest first."""
        own = serial_of(self.bus.member)
        return sorted((worker for worker in self.group.others if serial_of(worker) < own), key=serial_of)

    async def ask_supervisor(self, subject: str, data: bytes = b"", timeout: float = 5.0) -> bytes | None:
        answers = await self.group.ask(subject, data, members=[self.supervisor], timeout=timeout)
        return answers.by_member.get(self.supervisor)

    async def start(self) -> None:
        await self.group.start()
        await self.tables.start()

    async def close(self) -> None:
        await self.tables.close()
        await self.group.close()
