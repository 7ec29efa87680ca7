"""Where the keys that the admin API made are kept: in the store if there is one, and in the data folder.

A key is only ever made and then revoked, and a revoked one is remembered. So two copies can be merged at any
age, and neither an emptied store nor a replica that was long away loses a key or brings one back.
"""

import logging
from collections.abc import Callable

from pydantic import ValidationError

from llmproxy.admin.key_entries import IssuedKey
from llmproxy.cluster.replica import Replica
from llmproxy.cluster.tables import MAX_KEYS, Table
from llmproxy.folder import key_mark
from llmproxy.folder.data_folder import DataFolder
from llmproxy.storage import StorageError

log = logging.getLogger(__name__)

_NAME = "keys"
_UNKNOWN, _MADE, _REVOKED = range(3)


class KeyTable:
    def __init__(
        self, replica: Replica | None, folder: DataFolder | None, on_change: Callable[[], None]
    ) -> None:
        self.keys: dict[str, IssuedKey] = {}  # by digest
        self.is_marked: bool | None = (
            False  # Whether the folder says that it has had keys, if it can be seen.
        )
        self._replica = replica
        self._folder = folder
        self._on_change = on_change
        self._main = replica.tables[_NAME] if replica else folder.tables[_NAME] if folder else Table()
        self._main.on_change.append(self._changed)
        if replica and folder:
            folder.tables[_NAME].on_change.append(self._restore)

    @property
    def is_read(self) -> bool:
        return self._folder is None or self._folder.is_loaded

    @property
    def may_be_lost(self) -> bool:
        """Whether this gateway could start with no trace of the keys. A new replica has a new folder."""
        return self._replica is not None or self._folder is None

    @property
    def obstacle(self) -> str:
        """Says why a change that was not confirmed is not saved either. It is empty if it was saved."""
        if self._replica:
            return "" if self._replica.store.up else "The store is down."
        return self._folder.database.problem if self._folder else ""

    async def load(self) -> None:
        if self._folder and (path := self._folder.database.folder):
            self.is_marked = await key_mark.is_marked(path)

    async def prepare_for_a_key(self) -> None:
        """Raises StorageError if a new key could not be saved now."""
        if self._replica and self.obstacle:
            raise StorageError(self.obstacle)
        if self._folder and not self._replica:
            await self._folder.database.probe()
            await self.mark()

    async def mark(self) -> None:
        if self._folder and (path := self._folder.database.folder) and not self.is_marked:
            try:
                await key_mark.mark(path)
            except OSError as error:
                raise StorageError(f"The data folder {path} cannot be written ({error.strerror}).") from None
            self.is_marked = True

    async def set(self, digest: str, key: IssuedKey) -> bool:
        """Returns as `Table.set` does. When it is full, the key that ended first makes room."""
        if digest not in self._main.values and len(self._main.values) >= MAX_KEYS:
            ended = [
                (each.revoked or each.expires, old)
                for old, each in self.keys.items()
                if not each.works_at(key.created)
            ]
            if ended:
                await self._main.remove(min(ended)[1])
        return await self._main.set(digest, key.stored())

    def _changed(self, digest: str) -> None:
        value = self._main.values.get(digest)
        self.keys.pop(digest, None)
        if value is not None:
            try:
                self.keys[digest] = IssuedKey.model_validate(value)
            except ValidationError:
                log.warning("A key that the admin API made cannot be read; it is not admitted")
        self._on_change()
        if self._replica and self._folder:
            saved = self._folder.tables[_NAME].values.get(digest)
            if value is not None and _stage(saved) > _stage(value):
                self._restore(digest)
            elif saved != value:
                self._folder.tables.change(_NAME, digest, value)

    def _restore(self, digest: str) -> None:
        """Gives the replicas the folder's copy of a key, if that is further on than theirs."""
        assert self._replica and self._folder
        saved = self._folder.tables[_NAME].values.get(digest)
        if _stage(saved) > _stage(self._main.values.get(digest)):
            self._replica.tables.restore(_NAME, digest, saved, is_final=_stage(saved) == _REVOKED)


def _stage(value: object) -> int:
    if not isinstance(value, dict):
        return _UNKNOWN
    return _REVOKED if "revoked" in value else _MADE
