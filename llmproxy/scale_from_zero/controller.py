"""Wakes one pool and scales it down. It outlives reloads, which only change its policy.

One loop compares demand with what is running, and a step of it never awaits. The pool is started only
from `_wake` and stopped only from `_while_draining`; `_observe` is where demand is read. Among replicas
only the pool's leader takes those steps, and the others `_follow` its phase.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any, Literal

from llmproxy.admission.queue import WaitQueue
from llmproxy.fleet.pool import Pool
from llmproxy.scale_from_zero.activators.contract import ActivationError, Activator, Site
from llmproxy.scale_from_zero.board import UNKNOWN, Board, View
from llmproxy.scale_from_zero.groups import Groups
from llmproxy.scale_from_zero.phases import Phase, Standing
from llmproxy.scale_from_zero.policy import Backoff, Policy
from llmproxy.scale_from_zero.presence import Presence, Probes
from llmproxy.scale_from_zero.reports import Report
from llmproxy.scale_from_zero.waiting_room import WaitingRoom
from llmproxy.tasks import Tasks

log = logging.getLogger(__name__)

_TICK, _TICK_ASLEEP = 0.1, 1.0
_LONGEST_FIRST_POLL = 30.0
_LONGEST_EXIT = 5.0  # for endpoints to stop answering after `down`
_LAST_CHANCE = 2.0  # for a running activator, when the controller closes
# A pool keeps its turn for this long after its last request, so that clients who give up and retry get it.
_TURN_KEPT = 10.0
_CATCH_UP = 5.0  # for other replicas to see that the pool has woken, and send what waits


class Controller:
    def __init__(
        self,
        pool: Pool,
        monitor: Probes,
        queue: WaitQueue,
        groups: Groups,
        policy: Policy,
        board: Board | None,
    ) -> None:
        self._pool, self._monitor, self._groups, self._policy = pool, monitor, groups, policy
        self._site, self._presence = Site(pool, monitor.connector), Presence(pool, monitor)
        self._changed, self._tasks = asyncio.Event(), Tasks()
        self.standing = Standing(self._changed.set)
        self.room = WaitingRoom(pool, queue, self.standing)
        self.activations: Counter[tuple[str, str]] = Counter()  # by action and result
        self.scales_idle = True
        self._loop: asyncio.Task[None]
        self._action: asyncio.Task[None] | None = None
        self._up_backoff, self._down_backoff = Backoff(), Backoff()
        self._entered_at = 0.0
        self._wants_waking = self._is_acting = False
        self._board, self._view = board, UNKNOWN if board else View()
        self._followed: Report | None = None
        self._drain = ""
        self._announced: object = None

    def start(self, first_poll: Callable[[], Awaitable[None]]) -> None:
        self._pool.phase, self._pool.last_resort = self.standing.phase, False
        self._pool.changed()
        self._monitor.on_presence = self._changed.set
        self._groups.standings.append(self.standing)
        self._begin(self._find_out(first_poll))
        self._loop = self._tasks.keep_running(self._reconcile_forever)

    def configure(self, policy: Policy) -> None:
        """An activator that is running finishes. The new one makes the next move."""
        if policy is not self._policy:
            self._up_backoff.reset()
            self._down_backoff.reset()
            self.room.fail("", 0)
        self._policy = policy
        # The other half of `wait` is for the drain and the start.
        self.standing.group, self.standing.patience = policy.group, policy.wait / 2
        self._changed.set()

    def stop(self) -> None:
        """Leaves the back ends as they are, and the pool as if it had never had the plugin."""
        self._loop.cancel()
        self._groups.standings.remove(self.standing)
        self._monitor.on_presence = None
        self._monitor.hurry(False)
        self._monitor.set_expect_down(False)
        self._pool.phase, self._pool.last_resort = "", True
        self._presence.let_go()
        self._pool.changed()
        self.room.close()

    async def close(self) -> None:
        """After `stop`."""
        if self._action and self._is_acting:
            await asyncio.wait((self._action,), timeout=_LAST_CHANCE)
        await self._tasks.close()

    def report(self) -> Report | None:
        if not self._policy.activator:
            return None
        room, now = self.room, monotonic()
        return Report(
            phase=self.standing.phase,
            acting=self._is_acting,
            waiting=room.is_wanted(now),
            busy=room.demand > 0,
            unused_for=max(now - self.standing.used_at, 0),
            drain="" if self._followed and self._pool.in_flight else self._drain,
            lingering=bool(self._presence.lingering),
            failure=room.failure,
            retry_in=max(room.failed_until - now, 0),
        )

    def see(self, view: View) -> None:
        self._view = view
        self._changed.set()

    async def _reconcile_forever(self) -> None:
        while True:
            self._changed.clear()
            self._step(monotonic())
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_ASLEEP if self.standing.phase is Phase.ASLEEP else _TICK):
                    await self._changed.wait()

    def _step(self, now: float) -> None:
        leader = None if self._is_acting else self._view.leader
        if self._followed and not leader:
            self._take_over(self._followed, now)
        self._followed = leader
        self._observe(now)
        if leader:
            self._follow(leader, now)
        else:
            self._lead(now)
        self._presence.impose(self.standing.phase)
        self._monitor.hurry(self._is_awaited())
        if self.room.held:
            self.room.look_again()
        news = self.standing.phase, self._is_acting, self._wants_waking, self._drain
        if self._board and news != self._announced:
            self._announced = news
            self._board.post_soon()

    def _follow(self, leader: Report, now: float) -> None:
        phase = leader.phase
        # Our probes may be older than the `down`.
        was_stopped = leader.lingering or self.standing.phase in (Phase.DRAINING, Phase.STOPPING)
        if was_stopped and phase in (Phase.ASLEEP, Phase.QUEUED, Phase.WAKING):
            self._presence.stopped()
        elif phase is Phase.AWAKE:
            self._presence.started()
        self.room.fail(leader.failure, now + leader.retry_in)
        self.standing.wanted_since = (self.standing.wanted_since or now) if phase is Phase.QUEUED else None
        if phase is Phase.AWAKE and not self._presence.any_up:
            self._enter(Phase.WAKING)
        elif phase is Phase.AWAKE and self.standing.phase is not Phase.AWAKE:
            self._become_awake(now)
        elif phase is not Phase.STARTING:
            self._enter(phase)
        self._drain = leader.drain

    def _take_over(self, last: Report, now: float) -> None:
        """The leader has gone, or cannot be heard. It may have made one more move than it reported."""
        self.standing.used_at = now
        if last.phase is Phase.STOPPING or (last.phase is Phase.DRAINING and not self._pool.in_flight):
            self._presence.stopped()
            self._up_backoff.until = now + _LONGEST_EXIT
            self._enter(Phase.UNREADY)
        elif last.phase is Phase.WAKING:
            self._presence.started()
            self._enter(Phase.UNREADY if last.acting else Phase.WAKING)
        elif last.phase in (Phase.AWAKE, Phase.DRAINING):
            self._resume()

    def _lead(self, now: float) -> None:
        match self.standing.phase:
            case Phase.AWAKE:
                self._while_awake(now)
            case Phase.DRAINING:
                self._while_draining(now)
            case Phase.STARTING | Phase.STOPPING:
                pass  # the running action ends these
            case _ if self._presence.any_up:
                self._become_awake(now)  # whoever started it
            case _ if self._policy.activator is None:
                self._enter(Phase.WAKING if self.room.held else Phase.ASLEEP)
            case Phase.ASLEEP | Phase.QUEUED:
                self._while_asleep(now)
            case Phase.WAKING:
                self._while_waking(now)
            case Phase.UNREADY:
                self._while_unready(now)

    def _observe(self, now: float) -> None:
        standing, room = self.standing, self.room
        view = View() if self._followed else self._view
        awaited_elsewhere = any(peer.waiting for peer in view.peers)
        self._wants_waking, room.asked = room.asked or room.held > 0 or awaited_elsewhere, False
        standing.used_at = max(standing.used_at, view.used_at)
        # Those who use an engine directly keep it from being idle, too.
        others = standing.phase is Phase.AWAKE and any(endpoint.load for endpoint in self._pool.endpoints)
        others = others or any(peer.busy for peer in view.peers)
        was_busy, standing.busy = standing.busy, self._wants_waking or room.demand > 0 or others
        if standing.busy or was_busy:
            standing.used_at = now
        elif now - standing.used_at > _TURN_KEPT:
            standing.wanted_since = None
        # Requests that were just released get their leases first, or two pools could swap for ever.
        released = room.released or (awaited_elsewhere and now - standing.awake_at < _CATCH_UP)
        standing.may_stop = bool(
            self._policy.activator
            and not (self._action or released)
            and self._down_backoff.until <= now < self._view.complete_until
        )

    def _while_asleep(self, now: float) -> None:
        if not self._wants_waking:
            self._enter(Phase.ASLEEP)
            return
        if self.standing.wanted_since is None:
            self.standing.wanted_since = now
        self._enter(Phase.QUEUED)
        if self._groups.has_place(self.standing):
            self._wake(now)

    def _while_waking(self, now: float) -> None:
        if not self._action and now - self._entered_at >= self._policy.wait:
            log.warning("Pool %s has no ready endpoint %g s after `up`", self._pool.name, self._policy.wait)
            self._up_backoff.failed()
            self._enter(Phase.UNREADY)

    def _while_unready(self, now: float) -> None:
        if self._should_stop(now):
            self._enter(Phase.DRAINING)
        elif self._wants_waking:
            self._wake(now)

    def _while_awake(self, now: float) -> None:
        if not self._presence.any_up:
            if self._policy.activator:
                log.warning("Pool %s has lost its endpoints; a request will start it again", self._pool.name)
            self._enter(Phase.UNREADY if self._policy.activator else Phase.ASLEEP)
        elif self._should_stop(now):
            self._enter(Phase.DRAINING)

    def _while_draining(self, now: float) -> None:
        activator = self._policy.activator
        has_cause = self._is_idle(now) or self._groups.is_place_wanted(self.standing)
        if not activator or not has_cause or now >= self._view.complete_until:
            self._resume()
        elif not self._pool.in_flight and self._view.drained in (None, self._drain):
            self._enter(Phase.STOPPING)
            self._begin(self._scale_down(activator), acting=True)

    def _is_idle(self, now: float) -> bool:
        standing = self.standing
        return self.scales_idle and not standing.busy and now - standing.used_at >= self._policy.idle

    def _should_stop(self, now: float) -> bool:
        standing = self.standing
        return standing.may_stop and (self._is_idle(now) or self._groups.is_displaced(standing, now))

    def _is_awaited(self) -> bool:
        """Whether requests, its own or its group's, wait for what a probe can show."""
        phase = self.standing.phase
        if phase is Phase.STOPPING and self._groups.is_place_wanted(self.standing):
            return True
        return (self.room.held > 0 or self._wants_waking) and phase not in (Phase.QUEUED, Phase.DRAINING)

    def _wake(self, now: float) -> None:
        if self._policy.activator and not self._action and now >= self._up_backoff.until:
            self.standing.wanted_since = None
            self._enter(Phase.WAKING)
            self._begin(self._scale_up(self._policy.activator), acting=True)

    def _become_awake(self, now: float) -> None:
        self.standing.awake_at = self.standing.used_at = now
        self.standing.wanted_since = None
        self._up_backoff.reset()
        self.room.fail("", 0)
        self._enter(Phase.AWAKE)

    def _resume(self) -> None:
        self._enter(Phase.AWAKE if self._presence.any_up else Phase.UNREADY)

    def _enter(self, phase: Phase) -> None:
        # An action can end after `stop`, when the pool is no longer ours.
        if phase is self.standing.phase or self.standing not in self._groups.standings:
            return
        self.standing.phase = self._pool.phase = phase
        self._monitor.set_expect_down(phase is not Phase.AWAKE)
        self._entered_at = monotonic()
        self._drain = secrets.token_hex(8) if phase is Phase.DRAINING else ""
        if phase is not Phase.QUEUED or not self._groups.has_place(self.standing):
            log.info("Pool %s is %s", self._pool.name, phase)
        self._presence.impose(phase)
        self._pool.models_changed()
        self._groups.changed(self.standing)

    def _begin(self, action: Coroutine[Any, Any, None], acting: bool = False) -> None:
        def ended(_: object) -> None:
            self._action, self._is_acting = None, False
            self._changed.set()

        self._action, self._is_acting = self._tasks.start(action), acting
        self._action.add_done_callback(ended)

    async def _find_out(self, first_poll: Callable[[], Awaitable[None]]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_FIRST_POLL):
                await first_poll()
        was_started = not self._presence.any_up and await self._was_started(unknown=False)
        if self.standing.phase is not Phase.STARTING:
            return  # the leader has told us
        self.standing.used_at = monotonic()
        if self._presence.any_up:
            self._become_awake(monotonic())
        else:
            self._enter(Phase.UNREADY if was_started else Phase.ASLEEP)

    async def _scale_up(self, activator: Activator) -> None:
        failure = await self._activate("up", activator)
        if not failure:
            self._presence.started()
        elif self.standing.phase is not Phase.AWAKE:
            self._up_backoff.failed()
            self.room.fail(failure, self._up_backoff.until)
            self._enter(Phase.UNREADY)

    async def _scale_down(self, activator: Activator) -> None:
        failure = await self._activate("down", activator)
        await self._monitor.poll_now()
        # A stop script fails when its server has already gone, and that must not block the group.
        if failure and (self._presence.any_up or await self._was_started(unknown=True)):
            self._down_backoff.failed()
            self._resume()
            return
        self._down_backoff.reset()
        self._presence.stopped()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_EXIT):
                while self._presence.lingering:
                    await asyncio.sleep(_TICK / 5)
        self._enter(Phase.ASLEEP)

    async def _activate(self, action: Literal["up", "down"], activator: Activator) -> str:
        """Gives the cause of a failure as clients may read it, or nothing."""
        cause = ""
        try:
            await (activator.up if action == "up" else activator.down)(self._site)
        except ActivationError as error:
            log.error("Pool %s could not be scaled %s: %s", self._pool.name, action, error)
            cause = error.cause
        except Exception:
            log.exception("Pool %s could not be scaled %s", self._pool.name, action)
            cause = "its activator failed; see the proxy's log"
        self.activations[action, "failed" if cause else "ok"] += 1
        return cause

    async def _was_started(self, unknown: bool) -> bool:
        is_up = getattr(self._policy.activator, "is_up", None)
        try:
            return bool(is_up and await is_up(self._site))
        except Exception as error:
            log.warning("Cannot tell whether pool %s is scaled up: %s", self._pool.name, error)
            return unknown
