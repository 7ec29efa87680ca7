"""The records' home in the store, where every replica finds the same."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from llmproxy.cluster.store import Command, Store, StoreDown
from llmproxy.storage import Listed, StorageError

log = logging.getLogger(__name__)

_FULL = (
    "The store has used nine tenths of its memory, so no more records are kept. "
    "Raise its maxmemory, or lower responses.max_storage or batches.max_storage."
)
# Every script begins with this, which also deletes a batch of expired records. A value has a key of its own,
# which expires by itself. The other keys are indexes, in which a record's id is its owner in hex, a colon and
# its name. Times are in microseconds on the store's clock.
_PRELUDE = """
local space, owner = KEYS[1], ARGV[1]
local expiries, lengths, sizes = space .. ':expiries', space .. ':lengths', space .. ':sizes'
local ages = space .. ':ages:' .. owner
local clock = redis.call('TIME')
local now = clock[1] * 1e6 + clock[2]
local function whole(number) return string.format('%.0f', number) end
local function remove(id)
  local its_owner, name = string.match(id, '^(%x*):(.*)$')
  local length = redis.call('HGET', lengths, id)
  redis.call('DEL', space .. ':value:' .. id)
  redis.call('ZREM', expiries, id)
  redis.call('ZREM', space .. ':ages:' .. its_owner, name)
  redis.call('HDEL', lengths, id)
  if length and redis.call('HINCRBY', sizes, its_owner, whole(0 - length)) <= 0 then
    redis.call('HDEL', sizes, its_owner)
  end
end
for _, id in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', whole(now), 'LIMIT', 0, 512)) do
  remove(id)
end
"""
# It takes the milliseconds to keep, the number of values, each name and value, and the names to renew.
# A full store would fail all that replicas share, and lets a script that has deleted something write on. So
# records leave a tenth of its memory free, if our user may ask about that.
_PUT = """
local memory = redis.pcall('INFO', 'memory')
if type(memory) == 'string' then
  local limit = tonumber(string.match(memory, '%smaxmemory:(%d+)')) or 0
  if limit > 0 and tonumber(string.match(memory, 'used_memory:(%d+)')) > 0.9 * limit then return 'full' end
end
local keep, first_renewed = tonumber(ARGV[2]), 4 + 2 * ARGV[3]
local function stamp(name)
  redis.call('ZADD', ages, whole(now), name)
  redis.call('ZADD', expiries, whole(now + keep * 1000), owner .. ':' .. name)
end
for i = 4, first_renewed - 1, 2 do
  local id = owner .. ':' .. ARGV[i]
  remove(id)
  redis.call('SET', space .. ':value:' .. id, ARGV[i + 1], 'PX', ARGV[2])
  redis.call('HSET', lengths, id, #ARGV[i + 1])
  redis.call('HINCRBY', sizes, owner, #ARGV[i + 1])
  stamp(ARGV[i])
end
for i = first_renewed, #ARGV do
  local key = space .. ':value:' .. owner .. ':' .. ARGV[i]
  if redis.call('PEXPIRE', key, ARGV[2]) == 1 then stamp(ARGV[i]) end
end
for _, index in ipairs({expiries, lengths, sizes, ages}) do
  if redis.call('PTTL', index) < keep then redis.call('PEXPIRE', index, ARGV[2]) end
end
"""
_DELETE = "for i = 2, #ARGV do remove(owner .. ':' .. ARGV[i]) end"
_OLDEST = """
local rows = {}
local found = redis.call('ZRANGEBYSCORE', ages, '-inf', '+inf', 'WITHSCORES', 'LIMIT', ARGV[2], ARGV[3])
for i = 1, #found, 2 do
  rows[#rows + 1] = {found[i], redis.call('HGET', lengths, owner .. ':' .. found[i]) or 0, found[i + 1]}
end
return rows
"""
_SIZES = "return redis.call('HGETALL', sizes)"


class StoreRecords:
    """A `Storage`."""

    def __init__(self, store: Store) -> None:
        self.problem = ""  # It is set while puts are refused for lack of memory.
        self._store = store

    async def put(
        self, space: str, owner: str, values: Mapping[str, bytes], keep: float, renew: Sequence[str] = ()
    ) -> None:
        pairs = [part for name, value in values.items() for part in (name.encode(), value)]
        if await self._script(_PUT, space, owner, max(int(keep * 1000), 1), len(values), *pairs, *renew):
            if not self.problem:
                log.error("%s", _FULL)
            self.problem = _FULL
            raise StorageError(_FULL)
        self.problem = ""

    async def get(self, space: str, owner: str, names: Sequence[str]) -> list[bytes | None]:
        prefix = self._store.key(f"records:{space}:value:{owner.encode().hex()}:")
        return list(await self._run(("MGET", *(prefix + name for name in names)))) if names else []

    async def delete(self, space: str, owner: str, names: Sequence[str]) -> None:
        await self._script(_DELETE, space, owner, *names)

    async def oldest(self, space: str, owner: str, limit: int, skip: int = 0) -> list[Listed]:
        rows = await self._script(_OLDEST, space, owner, skip, limit)
        return [Listed(name.decode(), int(size), float(written) / 1e6) for name, size, written in rows]

    async def sizes(self, space: str) -> dict[str, int]:
        fields = await self._script(_SIZES, space, "")
        pairs = zip(fields[::2], map(int, fields[1::2]), strict=True)
        return {bytes.fromhex(owner.decode()).decode(): size for owner, size in pairs if size}

    async def _script(self, script: str, space: str, owner: str, *arguments: str | bytes | int) -> Any:
        key = self._store.key(f"records:{space}")
        return await self._run(("EVAL", _PRELUDE + script, 1, key, owner.encode().hex(), *arguments))

    async def _run(self, command: Command) -> Any:
        try:
            [reply] = await self._store.run(command)
        except StoreDown:
            raise StorageError(f"The store is down: {self._store.cause}") from None
        return reply
