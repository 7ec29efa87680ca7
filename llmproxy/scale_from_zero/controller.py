"""The reconcile loop that wakes one pool and scales it down, through the phases of `phases.py`.

A step of the loop compares demand with what is running, and never awaits. Slow work, such as the activator,
runs as one background action at a time. Only `_wake` starts the pool, and only `_while_draining` stops it.
Among replicas, the pool's leader takes those decisions in `_lead`, and the others copy it in `_follow`.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

from llmproxy.admission.queue import WaitQueue
from llmproxy.fleet.pool import Pool
from llmproxy.scale_from_zero.activation import Activations
from llmproxy.scale_from_zero.activators.contract import ActivationTarget, Activator
from llmproxy.scale_from_zero.election import ALONE, UNKNOWN, ClusterView, LeaderElection
from llmproxy.scale_from_zero.groups import Groups
from llmproxy.scale_from_zero.heartbeat import PoolReport
from llmproxy.scale_from_zero.liveness import Liveness, PoolMonitor
from llmproxy.scale_from_zero.phases import Phase, PoolStatus
from llmproxy.scale_from_zero.policy import Policy
from llmproxy.scale_from_zero.waiting_room import WaitingRoom
from llmproxy.tasks import Tasks
from llmproxy.waiting import Backoff, move_on_after

log = logging.getLogger(__name__)

_STEP_INTERVAL = 0.1
_STEP_INTERVAL_ASLEEP = 1.0
_FIRST_POLL_TIMEOUT = 30.0
_FIRST_RETRY_DELAY = 1.0  # of an activator that fails
_MAX_RETRY_DELAY = 60.0
# Endpoints get this long to stop answering after `down`.
_EXIT_TIMEOUT = 5.0
_EXIT_POLL_INTERVAL = 0.02
# A running activator gets this long to finish when the controller closes.
_CLOSE_TIMEOUT = 2.0
# A pool keeps its turn in its group for this long after its last request, for clients that give up and retry.
_TURN_KEPT_FOR = 10.0
# Other replicas get this long to see that the pool has woken, and to send their waiting requests.
_PEER_GRACE = 5.0


class Controller:
    """Moves one pool through its phases."""

    def __init__(
        self,
        pool: Pool,
        monitor: PoolMonitor,
        queue: WaitQueue,
        groups: Groups,
        policy: Policy,
        election: LeaderElection | None,
    ) -> None:
        self._pool = pool
        self._monitor = monitor
        self._groups = groups
        self._policy = policy
        self._election = election
        self._liveness = Liveness(pool, monitor)
        self._step_due = asyncio.Event()
        self.status = PoolStatus(notify=self._step_due.set)
        self.room = WaitingRoom(pool, queue, self.status)
        self.activations = Activations(ActivationTarget(pool, monitor.connector))
        self.scales_down_when_idle = True

        self._tasks = Tasks()
        self._loop: asyncio.Task[None]
        self._action: asyncio.Task[None] | None = None
        self._activator_running = False  # The action is an `up` or a `down`.
        self._up_backoff = Backoff(_FIRST_RETRY_DELAY, _MAX_RETRY_DELAY)
        self._down_backoff = Backoff(_FIRST_RETRY_DELAY, _MAX_RETRY_DELAY)
        self._phase_entered_at = 0.0
        self._wake_wanted = False

        self._view = UNKNOWN if election else ALONE
        self._leader: PoolReport | None = None  # It is None if this replica led in the last step.
        self._drain_id = ""
        self._last_announced: tuple[Phase, bool, bool, str] | None = None

    def start(self, first_poll: Callable[[], Awaitable[None]]) -> None:
        self._publish_phase(self.status.phase)
        self._pool.last_resort = False  # An ejected endpoint may be a stopped one, so requests wait instead.
        self._pool.changed()
        self._monitor.on_liveness_change = self._step_due.set
        self._groups.pools.append(self.status)
        self._start_action(self._find_initial_phase(first_poll), runs_activator=False)
        self._loop = self._tasks.keep_running(self._reconcile_forever)

    def configure(self, policy: Policy) -> None:
        """A running activator finishes undisturbed. The new policy's activator makes the next move."""
        if policy is not self._policy:
            self._up_backoff.reset()
            self._down_backoff.reset()
            self.room.clear_failure()
        self._policy = policy
        self.status.group = policy.group
        # The other half of `wait` is left for the displaced pool to drain and for this one to start.
        self.status.max_queue_time = policy.wait / 2
        self._step_due.set()

    def stop(self) -> None:
        """Leaves the back ends as they are, and the pool as if it had never had the plugin."""
        self._loop.cancel()
        self._groups.pools.remove(self.status)
        self._monitor.on_liveness_change = None
        self._monitor.set_fast_polling(False)
        self._monitor.set_expect_down(False)
        self._pool.phase = ""
        self._pool.is_dormant = False
        self._pool.last_resort = True
        self._liveness.release_holds()
        self._pool.changed()
        self.room.close()

    async def close(self) -> None:
        """Call this after `stop`."""
        if self._action and self._activator_running:
            await asyncio.wait((self._action,), timeout=_CLOSE_TIMEOUT)
        await self._tasks.close()

    def report(self) -> PoolReport | None:
        if not self._policy.activator:
            return None
        now = monotonic()
        withholds_confirmation = self._leader is not None and self._pool.in_flight > 0
        return PoolReport(
            phase=self.status.phase,
            acting=self._activator_running,
            waiting=self.room.has_waiters(now),
            busy=self.room.demand > 0,
            unused_for=max(now - self.status.used_at, 0),
            drain="" if withholds_confirmation else self._drain_id,
            lingering=bool(self._liveness.lingering),
            failure=self.room.failure,
            retry_in=max(self.room.failed_until - now, 0),
        )

    def update_view(self, view: ClusterView) -> None:
        self._view = view
        self._step_due.set()

    async def _reconcile_forever(self) -> None:
        while True:
            self._step_due.clear()
            self._step(monotonic())
            interval = _STEP_INTERVAL_ASLEEP if self.status.phase is Phase.ASLEEP else _STEP_INTERVAL
            async with move_on_after(interval):
                await self._step_due.wait()

    def _step(self, now: float) -> None:
        # A replica whose activator is running leads until that has ended, whatever the election says.
        leader = None if self._activator_running else self._view.leader
        if self._leader and not leader:
            self._take_over(self._leader, now)
        self._leader = leader
        self._observe_demand(now)
        if leader:
            self._follow(leader, now)
        else:
            self._lead(now)
        self._liveness.apply_holds(self.status.phase)
        self._monitor.set_fast_polling(self._needs_fast_polling())
        if self.room.held:
            self.room.recheck()
        announcement = (self.status.phase, self._activator_running, self._wake_wanted, self._drain_id)
        if self._election and announcement != self._last_announced:
            self._last_announced = announcement
            self._election.send_heartbeat_soon()

    def _observe_demand(self, now: float) -> None:
        status = self.status
        view = ALONE if self._leader else self._view  # Only the leader adds up the replicas' demand.
        peers_waiting = any(peer.waiting for peer in view.peers)
        peers_busy = any(peer.busy for peer in view.peers)
        # Clients that use an engine directly keep the pool from being idle, too.
        engines_busy = status.phase is Phase.AWAKE and any(endpoint.load for endpoint in self._pool.endpoints)
        self._wake_wanted = self.room.take_arrival() or self.room.held > 0 or peers_waiting

        was_busy = status.busy
        status.busy = self._wake_wanted or self.room.demand > 0 or engines_busy or peers_busy
        status.used_at = max(status.used_at, view.used_at)
        if status.busy or was_busy:
            status.used_at = now
        elif now - status.used_at > _TURN_KEPT_FOR:
            status.queued_since = None

        # Requests that were just released must get their leases first, or two pools could swap for ever.
        just_released = self.room.released > 0 or (peers_waiting and now - status.awake_at < _PEER_GRACE)
        status.may_stop = (
            self._policy.activator is not None
            and self._action is None
            and not just_released
            and self._down_backoff.until <= now < self._view.complete_until
        )

    def _follow(self, leader: PoolReport, now: float) -> None:
        status = self.status
        # Our last probes may be older than the leader's `down`, so they must not make an endpoint ready.
        was_stopped = leader.lingering or status.phase in (Phase.DRAINING, Phase.STOPPING)
        if was_stopped and leader.phase in (Phase.ASLEEP, Phase.QUEUED, Phase.WAKING):
            self._liveness.mark_stopped()
        elif leader.phase is Phase.AWAKE:
            self._liveness.mark_started()
        self.room.fail(leader.failure, now + leader.retry_in)
        status.queued_since = (status.queued_since or now) if leader.phase is Phase.QUEUED else None
        if leader.phase is Phase.AWAKE and not self._liveness.any_up:
            self._enter(Phase.WAKING)  # Our own probes have yet to see what the leader's saw.
        elif leader.phase is Phase.AWAKE and status.phase is not Phase.AWAKE:
            self._become_awake(now)
        elif leader.phase is not Phase.STARTING:
            self._enter(leader.phase)
        self._drain_id = leader.drain

    def _take_over(self, last: PoolReport, now: float) -> None:
        """Goes on from the last report of a lost leader, which may have made one more move after it."""
        self.status.used_at = now
        if last.phase is Phase.STOPPING or (last.phase is Phase.DRAINING and not self._pool.in_flight):
            # Its `down` may still be running, and an `up` must not overlap it.
            self._liveness.mark_stopped()
            self._up_backoff.until = now + _EXIT_TIMEOUT
            self._enter(Phase.UNREADY)
        elif last.phase is Phase.WAKING:
            # If its `up` was unfinished, the next request repeats it.
            self._liveness.mark_started()
            self._enter(Phase.UNREADY if last.acting else Phase.WAKING)
        elif last.phase in (Phase.AWAKE, Phase.DRAINING):
            self._cancel_scale_down()

    def _lead(self, now: float) -> None:
        match self.status.phase:
            case Phase.AWAKE:
                self._while_awake(now)
            case Phase.DRAINING:
                self._while_draining(now)
            case Phase.STARTING | Phase.STOPPING:
                pass  # The running action ends these phases.
            case _ if self._liveness.any_up:
                self._become_awake(now)  # It does not matter who started the endpoint.
            case _ if self._policy.activator is None:
                self._enter(Phase.WAKING if self.room.held else Phase.ASLEEP)
            case Phase.ASLEEP | Phase.QUEUED:
                self._while_asleep(now)
            case Phase.WAKING:
                self._while_waking(now)
            case Phase.UNREADY:
                self._while_unready(now)

    def _while_asleep(self, now: float) -> None:
        if not self._wake_wanted:
            self._enter(Phase.ASLEEP)
            return
        if self.status.queued_since is None:
            self.status.queued_since = now
        self._enter(Phase.QUEUED)
        if self._groups.has_place(self.status):
            self._wake(now)

    def _while_waking(self, now: float) -> None:
        if not self._action and now - self._phase_entered_at >= self._policy.wait:
            log.warning("Pool %s has no ready endpoint %g s after `up`", self._pool.name, self._policy.wait)
            self._up_backoff.record_failure()
            self._enter(Phase.UNREADY)

    def _while_unready(self, now: float) -> None:
        if self._should_stop(now):
            self._enter(Phase.DRAINING)
        elif self._wake_wanted:
            self._wake(now)

    def _while_awake(self, now: float) -> None:
        if self._liveness.any_up:
            if self._should_stop(now):
                self._enter(Phase.DRAINING)
        elif self._policy.activator:
            log.warning("Pool %s has lost its endpoints; a request will start it again", self._pool.name)
            self._enter(Phase.UNREADY)
        else:
            self._enter(Phase.ASLEEP)

    def _while_draining(self, now: float) -> None:
        activator = self._policy.activator
        has_reason = self._is_idle(now) or self._groups.is_place_wanted(self.status)
        if not activator or not has_reason or now >= self._view.complete_until:
            self._cancel_scale_down()
        elif not self._pool.in_flight and self._view.confirmed_drain in (None, self._drain_id):
            self._enter(Phase.STOPPING)
            self._start_action(self._scale_down(activator), runs_activator=True)

    def _is_idle(self, now: float) -> bool:
        unused_for = now - self.status.used_at
        return self.scales_down_when_idle and not self.status.busy and unused_for >= self._policy.idle

    def _should_stop(self, now: float) -> bool:
        return self.status.may_stop and (self._is_idle(now) or self._groups.is_displaced(self.status, now))

    def _needs_fast_polling(self) -> bool:
        """Whether requests, for this pool or another in its group, wait for a change that a probe shows."""
        phase = self.status.phase
        if phase is Phase.STOPPING and self._groups.is_place_wanted(self.status):
            return True
        return (self.room.held > 0 or self._wake_wanted) and phase not in (Phase.QUEUED, Phase.DRAINING)

    def _wake(self, now: float) -> None:
        if self._policy.activator and not self._action and now >= self._up_backoff.until:
            self.status.queued_since = None
            self._enter(Phase.WAKING)
            self._start_action(self._scale_up(self._policy.activator), runs_activator=True)

    def _become_awake(self, now: float) -> None:
        self.status.awake_at = now
        self.status.used_at = now
        self.status.queued_since = None
        self._up_backoff.reset()
        self.room.clear_failure()
        self._enter(Phase.AWAKE)

    def _cancel_scale_down(self) -> None:
        self._enter(Phase.AWAKE if self._liveness.any_up else Phase.UNREADY)

    def _enter(self, phase: Phase) -> None:
        # An action can end after `stop`, and must then leave the pool alone.
        if phase is self.status.phase or self.status not in self._groups.pools:
            return
        self.status.phase = phase
        self._publish_phase(phase)
        self._phase_entered_at = monotonic()
        self._drain_id = secrets.token_hex(8) if phase is Phase.DRAINING else ""
        # A pool that has a place leaves `queued` in the same step, so that phase is not worth a line.
        if phase is not Phase.QUEUED or not self._groups.has_place(self.status):
            log.info("Pool %s is %s", self._pool.name, phase)
        self._liveness.apply_holds(phase)
        self._pool.models_changed()
        self._groups.notify(self.status)

    def _publish_phase(self, phase: Phase) -> None:
        self._pool.phase = phase
        self._pool.is_dormant = phase is not Phase.AWAKE
        self._monitor.set_expect_down(self._pool.is_dormant)

    def _start_action(self, action: Coroutine[Any, Any, None], *, runs_activator: bool) -> None:
        self._activator_running = runs_activator
        self._action = self._tasks.start(action)
        self._action.add_done_callback(self._action_ended)

    def _action_ended(self, _task: object) -> None:
        self._action = None
        self._activator_running = False
        self._step_due.set()

    async def _find_initial_phase(self, first_poll: Callable[[], Awaitable[None]]) -> None:
        async with move_on_after(_FIRST_POLL_TIMEOUT):
            await first_poll()
        is_booting = self._liveness.any_running or await self._is_scaled_up(on_error=False)
        if self.status.phase is not Phase.STARTING:
            return  # We have taken the leader's phase meanwhile.
        self.status.used_at = monotonic()
        if self._liveness.any_up:
            self._become_awake(monotonic())
        else:
            self._enter(Phase.UNREADY if is_booting else Phase.ASLEEP)

    async def _scale_up(self, activator: Activator) -> None:
        failure = await self.activations.run(activator, "up")
        if not failure:
            self._liveness.mark_started()
        elif self.status.phase is not Phase.AWAKE:
            self._up_backoff.record_failure()
            self.room.fail(failure, self._up_backoff.until)
            self._enter(Phase.UNREADY)

    async def _scale_down(self, activator: Activator) -> None:
        failure = await self.activations.run(activator, "down")
        await self._monitor.poll_now()
        # A stop script fails when its server has already gone, and that must not block the group.
        if failure and (self._liveness.any_running or await self._is_scaled_up(on_error=True)):
            self._down_backoff.record_failure()
            self._cancel_scale_down()
            return
        self._down_backoff.reset()
        self._liveness.mark_stopped()
        async with move_on_after(_EXIT_TIMEOUT):
            while self._liveness.lingering:
                await asyncio.sleep(_EXIT_POLL_INTERVAL)
        self._enter(Phase.ASLEEP)

    async def _is_scaled_up(self, *, on_error: bool) -> bool:
        return await self.activations.is_scaled_up(self._policy.activator, on_error=on_error)
