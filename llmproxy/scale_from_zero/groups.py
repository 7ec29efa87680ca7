"""Shares a group's places among its pools. It only reads their status, and does no I/O."""

from collections.abc import Collection, Mapping

from llmproxy.config.schema import Group
from llmproxy.scale_from_zero.phases import Phase, PoolStatus

# A pool holds a place in all of these phases, but one that is leaving will soon free it.
_STAYING = (Phase.STARTING, Phase.WAKING, Phase.AWAKE, Phase.UNREADY)
_LEAVING = (Phase.DRAINING, Phase.STOPPING)
_ANY_PHASE = tuple(Phase)


class Groups:
    def __init__(self) -> None:
        self.rules: Mapping[str, Group] = {}  # by group name
        self.pools: list[PoolStatus] = []

    def has_place(self, pool: PoolStatus) -> bool:
        """Whether a queued pool may wake now. Free places go to pools in the order in which they asked."""
        if pool.group is None:
            return True
        free = self.rules[pool.group].capacity - len(self._members(pool.group, _STAYING + _LEAVING))
        return pool in self._queue(pool.group)[: max(free, 0)]

    def is_displaced(self, pool: PoolStatus, now: float) -> bool:
        """Whether the pool is among those that must stop so that the queued pools fit."""
        if pool.group is None or not (queue := self._queue(pool.group)):
            return False
        rules = self.rules[pool.group]
        staying = self._members(pool.group, _STAYING)
        free = rules.capacity - len(staying)
        victims = sorted(
            (other for other in staying if _may_be_displaced(other, rules, now)), key=_stop_order
        )
        for waiter in queue:
            # A pool that is serving requests gives way only to one that has waited too long.
            overdue = now - (waiter.queued_since or 0) >= min(rules.max_wait, waiter.max_queue_time)
            while free < 1 and victims and (overdue or not _is_serving(victims[0])):
                if victims.pop(0) is pool:
                    return True
                free += 1
            free -= 1
        return False

    def is_place_wanted(self, pool: PoolStatus) -> bool:
        """Whether a pool that is leaving would keep another out if it stayed."""
        if pool.group is None:
            return False
        asking = sum(other.queued_since is not None for other in self._members(pool.group, _ANY_PHASE))
        staying = len(self._members(pool.group, _STAYING))
        return asking > 0 and staying + asking >= self.rules[pool.group].capacity

    def notify(self, pool: PoolStatus) -> None:
        """Makes the pool and the rest of its group take a step, after the pool's phase has changed."""
        for member in self._members(pool.group, _ANY_PHASE) if pool.group else [pool]:
            member.notify()

    def _members(self, group: str, phases: Collection[Phase]) -> list[PoolStatus]:
        return [pool for pool in self.pools if pool.group == group and pool.phase in phases]

    def _queue(self, group: str) -> list[PoolStatus]:
        return sorted(self._members(group, [Phase.QUEUED]), key=lambda pool: pool.queued_since or 0)


def _may_be_displaced(pool: PoolStatus, rules: Group, now: float) -> bool:
    had_its_turn = pool.phase is Phase.AWAKE and now - pool.awake_at >= rules.min_awake
    return pool.may_stop and (had_its_turn or pool.phase is Phase.UNREADY)


def _stop_order(pool: PoolStatus) -> tuple[bool, bool, float]:
    """Unready pools go first, then idle ones, and among equals the least recently used."""
    return pool.phase is Phase.AWAKE, pool.busy, pool.used_at


def _is_serving(pool: PoolStatus) -> bool:
    return pool.busy and pool.phase is Phase.AWAKE
