"""Shares a group's places among its pools. It only reads their standings, and does no I/O."""

from collections.abc import Mapping

from llmproxy.config.schema import Group
from llmproxy.scale_from_zero.phases import Phase, Standing

_STAYING = (Phase.STARTING, Phase.WAKING, Phase.AWAKE, Phase.UNREADY)
_LEAVING = (Phase.DRAINING, Phase.STOPPING)


class Groups:
    def __init__(self) -> None:
        self.rules: Mapping[str, Group] = {}
        self.standings: list[Standing] = []

    def has_place(self, pool: Standing) -> bool:
        """Places go to the queued pools in the order in which they asked."""
        if pool.group is None:
            return True
        free = self.rules[pool.group].capacity - len(self._members(pool, *_STAYING, *_LEAVING))
        return pool in self._line(pool)[: max(free, 0)]

    def is_displaced(self, pool: Standing, now: float) -> bool:
        """Whether it is among those that must go so that the queued pools fit."""
        if pool.group is None or not (line := self._line(pool)):
            return False
        rules, staying = self.rules[pool.group], self._members(pool, *_STAYING)
        room = rules.capacity - len(staying)
        movable = sorted(
            (other for other in staying if _is_movable(other, rules, now)),
            key=lambda other: (other.phase is Phase.AWAKE, other.busy, other.used_at),
        )
        for waiter in line:
            overdue = now - (waiter.wanted_since or 0) >= min(rules.max_wait, waiter.patience)
            while room < 1 and movable and (overdue or not _is_serving(movable[0])):
                if movable.pop(0) is pool:
                    return True
                room += 1
            room -= 1
        return False

    def is_place_wanted(self, pool: Standing) -> bool:
        """Whether a pool that is leaving would, by staying, keep another out."""
        if pool.group is None:
            return False
        asking = sum(other.wanted_since is not None for other in self._members(pool, *Phase))
        return asking > 0 and len(self._members(pool, *_STAYING)) + asking >= self.rules[pool.group].capacity

    def changed(self, pool: Standing) -> None:
        for other in self._members(pool, *Phase) if pool.group else (pool,):
            other.notify()

    def _members(self, pool: Standing, *phases: Phase) -> list[Standing]:
        return [other for other in self.standings if other.group == pool.group and other.phase in phases]

    def _line(self, pool: Standing) -> list[Standing]:
        return sorted(self._members(pool, Phase.QUEUED), key=lambda other: other.wanted_since or 0)


def _is_movable(pool: Standing, rules: Group, now: float) -> bool:
    had_its_turn = pool.phase is Phase.AWAKE and now - pool.awake_at >= rules.min_awake
    return pool.may_stop and (had_its_turn or pool.phase is Phase.UNREADY)


def _is_serving(pool: Standing) -> bool:
    return pool.busy and pool.phase is Phase.AWAKE
