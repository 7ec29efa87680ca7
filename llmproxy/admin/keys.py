"""The client keys that the admin API has made, which count beside those of the config."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llmproxy.admin.key_entries import IssuedKey, read_key_entry
from llmproxy.admin.key_table import KeyTable
from llmproxy.cluster.replica import Replica
from llmproxy.cluster.tables import MAX_KEYS, TableFull
from llmproxy.config.schema import Auth, Config
from llmproxy.folder.data_folder import DataFolder
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.keys import key_digest, new_key
from llmproxy.storage import StorageError
from llmproxy.tasks import Tasks
from llmproxy.waiting import move_on_after

log = logging.getLogger(__name__)

# Expiry goes by the wall clock, which may be set at any time.
_REVIEW_INTERVAL = 1.0
# The shipped manifests set this variable where the data folder ends with its pod.
_TEMPORARY_DATA = "LLMPROXY_TEMPORARY_DATA"
_WOULD_OPEN = (
    "No key was made. This pod's data folder ends with it, so the next pod could be open to everyone. "
    "Set `auth.required: true` first."
)
_LATE = "The store is down or a process did not answer. The others get this change when they can."


class Keys:
    """Makes and revokes keys, and says whom to admit."""

    def __init__(
        self, replica: Replica | None, folder: DataFolder | None, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when `auth` or `lockout` may have changed, other than by `configure`."""
        self._on_change = on_change
        self._review_due = asyncio.Event()
        self._table = KeyTable(replica, folder, self._review_due.set)
        self._tasks = Tasks()
        self._config = Config()
        self._unsaved_revocations: set[str] = set()
        self._next_expiry = 0.0
        self._was_read = False

    def configure(self, config: Config) -> None:
        self._config = config

    async def load(self) -> None:
        await self._table.load()

    def start(self) -> None:
        """Call it once there is something for `on_change` to change."""
        self._tasks.keep_running(self._review_forever)

    async def close(self) -> None:
        await self._tasks.close()

    @property
    def auth(self) -> Auth:
        """The config's `auth`, with our keys among its own."""
        auth = self._config.auth
        now = time.time()
        ours = self._table.keys.values()
        digests = {key.digest for key in auth.keys}
        added = [key.entry for key in ours if key.works_at(now) and key.entry.digest not in digests]
        update: dict[str, object] = {"keys": (*auth.keys, *added)}
        # The engines still hold the prompts of a key that has ended.
        names = {key.name for key in auth.keys} | {key.entry.name for key in ours}
        if auth.separate_caches is None and len(names) > 1:
            update["separate_caches"] = True
        return auth.model_copy(update=update) if ours else auth

    @property
    def lockout(self) -> str:
        """Says why the gateway must not be open to everyone even if it has no keys now, if it must not."""
        table = self._table
        may_have_keys = bool(self._config.admin.key) if table.is_marked is None else table.is_marked
        if may_have_keys and not table.is_read:
            return "Nobody is admitted, because the keys in the data folder cannot be read."
        auth = self._config.auth
        is_opened = "required" in auth.model_fields_set and not auth.required
        if (table.is_marked or table.keys) and not is_opened:
            return (
                "Nobody is admitted, because no key that the admin API made is left. Add a key, or set "
                "`auth.required: false` and restart the proxy to open it to everyone."
            )
        return ""

    def problems(self) -> list[str]:
        auth = self._config.auth
        if self._table.keys and self._table.may_be_lost and not (auth.keys or auth.required):
            return [
                "Only keys from the admin API close this gateway, so a process that starts without them "
                "would be open to everyone. Set `auth.required: true`."
            ]
        return []

    def describe(self) -> dict[str, Any]:
        keys = sorted(self._table.keys.values(), key=lambda key: (key.entry.name, key.created))
        return {
            "in_config": list(dict.fromkeys(key.name for key in self._config.auth.keys)),
            "issued": [key.describe() for key in keys if key.revoked is None],
        }

    async def make(self, body: bytes, caller: str) -> dict[str, Any]:
        secret = new_key()
        digest = key_digest(secret).hex()
        key = read_key_entry(body, digest)
        auth = self._config.auth
        if os.environ.get(_TEMPORARY_DATA) and not (auth.keys or auth.required):
            raise Refused(409, "auth_not_required", _WOULD_OPEN)
        try:
            await self._table.prepare_for_a_key()
            is_confirmed = await self._table.set(digest, key)
            if not is_confirmed and (obstacle := self._table.obstacle):
                await self._table.set(digest, _revoked(key))
                raise StorageError(obstacle)
        except StorageError as error:
            raise Refused(503, "storage_unavailable", f"No key was made. {error}") from None
        except TableFull:
            raise Refused(409, "too_many_keys", f"The admin API keeps at most {MAX_KEYS} keys.") from None
        self._review()
        log.info("The operator at %s made a key named %s", caller, key.entry.name)
        for problem in self.problems():
            log.warning("%s", problem)
        return {**key.describe(), "key": secret, "partial": None if is_confirmed else _LATE}

    async def revoke(self, name: str, caller: str) -> dict[str, Any]:
        keys = {
            digest: _revoked(key)
            for digest, key in self._table.keys.items()
            if key.entry.name == name and (key.revoked is None or digest in self._unsaved_revocations)
        }
        if not keys:
            raise self._nothing_to_revoke(name)
        log.info("The operator at %s revokes the keys named %s", caller, name)
        self._unsaved_revocations |= keys.keys()
        is_confirmed = all(await asyncio.gather(*(self._table.set(*each) for each in keys.items())))
        self._review()
        if not is_confirmed and (obstacle := self._table.obstacle):
            message = f"This process has revoked the key, and will save that when it can. {obstacle}"
            raise Refused(503, "storage_unavailable", message)
        self._unsaved_revocations -= keys.keys()
        return {"name": name, "revoked": len(keys), "partial": None if is_confirmed else _LATE}

    def _nothing_to_revoke(self, name: str) -> Refused:
        if any(key.name == name for key in self._config.auth.keys):
            return Refused(409, "key_in_config", f"The key {quoted(name)} is in the config. Remove it there.")
        if obstacle := self._table.obstacle:
            return Refused(503, "storage_unavailable", f"No key {quoted(name)} is known here. {obstacle}")
        return Refused(404, "key_not_found", f"The admin API has made no key named {quoted(name)}.")

    async def _review_forever(self) -> None:
        """Applies what other processes have changed, many changes at once, and ends keys on time."""
        while True:
            self._review()
            if self._table.keys:
                with suppress(StorageError):  # The database reports a folder that cannot be written.
                    await self._table.mark()
            async with move_on_after(min(self._next_expiry - time.time(), _REVIEW_INTERVAL)):
                await self._review_due.wait()

    def _review(self) -> None:
        now = time.time()
        table = self._table
        if self._review_due.is_set() or now >= self._next_expiry or self._was_read != table.is_read:
            self._review_due.clear()
            self._was_read = table.is_read
            expiries = [key.expires for key in table.keys.values() if key.expires and key.works_at(now)]
            self._next_expiry = min(expiries, default=math.inf)
            self._on_change()


def _revoked(key: IssuedKey) -> IssuedKey:
    return key.model_copy(update={"revoked": time.time()})
