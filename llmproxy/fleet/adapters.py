"""Tells the versions of a LoRA adapter apart, and remembers the adapters that a restart has lost."""

from collections import Counter
from collections.abc import Iterable, Mapping

from llmproxy.protocol.model_list import ListedModel

Models = Mapping[str, ListedModel] | None

_MAX_LOST = 1024


def version_in(models: Models, name: str) -> str:
    """It is empty unless the list has an adapter of that name."""
    listed = models.get(name) if models else None
    return listed.version if listed else ""


def cache_name(name: str, lists: Iterable[Models]) -> str:
    """What an adapter's cached prompts are filed under. It changes whenever a server changes its version.

    vLLM keys its cache by an adapter's name and path, so a new path is a cold cache.
    """
    counts = Counter(filter(None, (version_in(models, name) for models in lists)))
    return f"{name}\0{sorted(counts.items() if len(counts) > 1 else counts)}"


class LostAdapters:
    """The adapters that a server had when it stopped, and has not listed since."""

    def __init__(self) -> None:
        self.names: frozenset[str] = frozenset()
        self.stopped_at = 0.0

    def server_stopped(self, models: Models, now: float) -> None:
        adapters = {name for name, model in (models or {}).items() if model.parent}
        self.names = frozenset(sorted(self.names | adapters)[:_MAX_LOST])
        self.stopped_at = now

    def forget(self, names: Iterable[str]) -> None:
        if self.names:
            self.names = self.names.difference(names)
