"""Calls the optional hooks of one pool's plugins. A hook that raises is reported, and stops nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llmproxy.fleet.pool import Pool


class PluginHost:
    def __init__(self, pool: Pool, on_error: Callable[[object, Exception], None]) -> None:
        self._pool = pool
        self._on_error = on_error
        self._started: list[object] = []

    async def start(self, plugins: Sequence[object]) -> None:
        """Starts those of the plugins that are not running yet."""
        for plugin in plugins:
            if not _is_among(plugin, self._started):
                self._started.append(plugin)
                await self._await_hook(plugin, "start", self._pool)

    async def close(self, keep: Sequence[object] = ()) -> None:
        """Closes every running plugin but those in `keep`."""
        closing = [plugin for plugin in self._started if not _is_among(plugin, keep)]
        self._started = [plugin for plugin in self._started if _is_among(plugin, keep)]
        for plugin in closing:
            await self._await_hook(plugin, "close")

    def hooks(self, plugins: Sequence[object], name: str) -> list[Callable[..., None]]:
        """Gives the hook of that name, guarded by `call`, of each plugin that has one."""
        return [partial(self.call, plugin, name) for plugin in plugins if hasattr(plugin, name)]

    def call(self, plugin: object, method: str, *args: object) -> Any:
        """Gives the method's result, or None if it raised."""
        try:
            return getattr(plugin, method)(*args)
        except Exception as error:
            self._on_error(plugin, error)
            return None

    async def _await_hook(self, plugin: object, name: str, *args: object) -> None:
        try:
            if hook := getattr(plugin, name, None):
                await hook(*args)
        except Exception as error:
            self._on_error(plugin, error)


def _is_among(plugin: object, plugins: Sequence[object]) -> bool:
    """Compares by identity, because two instances of a plugin may well be equal."""
    return any(plugin is other for other in plugins)
