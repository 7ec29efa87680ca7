"""A reload applies to all workers or to none.

The supervisor takes them through three steps together. Each loads the plan, and any may refuse it. Then each
starts what is new, and then all switch. A worker that fails after the first step is replaced.
"""

import asyncio
import logging
import pickle
import zlib
from collections.abc import Callable

from llmproxy.app.plan import Plan
from llmproxy.app.pool_runner import PoolRunner
from llmproxy.app.proxy import NEED_A_RESTART, Proxy
from llmproxy.app.workers.launch import Settings
from llmproxy.config.errors import ConfigError
from llmproxy.config.schema import Config
from llmproxy.state.group import MAX_DATA
from llmproxy.state.machine import Machine

log = logging.getLogger(__name__)

_LOAD_TIMEOUT = 15.0
_STEP_TIMEOUT = 60.0  # A worker waits up to 30 s for new endpoints.


def with_running_settings(running: Config, new: Config) -> Config:
    """Keeps what needs a restart as it is, so that a worker that is started later is like the others."""
    kept: dict[str, object] = {key: getattr(running, key) for key in NEED_A_RESTART}
    if (new.tls is None) != (running.tls is None):
        kept["tls"] = running.tls
    if new.admin.listen != running.admin.listen:
        # The old socket stays open, and it may be one that must not be left without a key.
        admin = {"listen": running.admin.listen, "key": new.admin.key or running.admin.key}
        kept["admin"] = new.admin.model_copy(update=admin)
    for key, value in kept.items():
        if getattr(new, key) != value:
            log.warning(
                "The change of `%s` takes effect only after a restart",
                "admin.listen" if key == "admin" else key,
            )
    return new.model_copy(update=kept)


async def reload_workers(
    machine: Machine, workers: list[str], settings: Settings, on_accepted: Callable[[], None]
) -> list[str]:
    """Gives the workers that have switched. Raises ConfigError if one has refused, and then none has."""
    question = zlib.compress(pickle.dumps(settings), 1)
    if len(question) > MAX_DATA:
        raise ConfigError(
            "the config is too large to pass to the workers; list endpoints in a file of their own"
        )
    answers = await machine.group.ask("reload.load", question, members=workers, timeout=_LOAD_TIMEOUT)
    if refusal := next(filter(None, answers.by_member.values()), None):
        raise ConfigError(refusal.decode())
    on_accepted()
    for step in ("reload.prepare", "reload.switch"):
        answers = await machine.group.ask(step, members=answers.by_member, timeout=_STEP_TIMEOUT)
    return list(answers.by_member)


class WorkerReloads:
    _plan: Plan
    _runners: dict[str, PoolRunner]

    def __init__(self, machine: Machine, proxy: Proxy) -> None:
        self._machine = machine
        self._proxy = proxy
        machine.group.answer("reload.load", self._load)
        machine.group.answer("reload.prepare", self._prepare)
        machine.group.answer("reload.switch", self._switch)
        machine.status.on_change.append(self._show_outcome)

    async def _load(self, question: bytes) -> bytes:
        settings: Settings = pickle.loads(zlib.decompress(question))
        try:
            self._plan = await asyncio.to_thread(settings.plan)
        except ConfigError as error:
            return str(error).encode(errors="replace")
        return b""

    async def _prepare(self, _: bytes) -> bytes:
        self._runners = await self._proxy.prepare_reload(self._plan)
        return b""

    async def _switch(self, _: bytes) -> bytes:
        await self._proxy.finish_reload(self._plan, self._runners)
        return b""

    def _show_outcome(self, _: str) -> None:
        """The admin API tells why the latest reload was rejected."""
        self._proxy.recorder.counts.reload_error = self._machine.status.values.get("reload_error", "")
