"""The GPU's slots for LoRA adapters."""

from collections import Counter


class AdapterSlots:
    """An adapter stays loaded until its slot is needed. None stands for the base model, which needs none."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # The least recently used adapter comes first.
        self._loaded: list[str] = []
        self._users: Counter[str] = Counter()

    def has_room_for(self, adapter: str | None) -> bool:
        return adapter is None or adapter in self._users or len(self._users) < self._capacity

    def acquire(self, adapter: str | None) -> bool:
        """Gives whether the adapter had to be loaded."""
        if adapter is None:
            return False
        self._users[adapter] += 1
        was_loaded = adapter in self._loaded
        if was_loaded:
            self._loaded.remove(adapter)
        elif len(self._loaded) == self._capacity:
            self._loaded.remove(next(name for name in self._loaded if name not in self._users))
        self._loaded.append(adapter)
        return not was_loaded

    def release(self, adapter: str | None) -> None:
        if adapter is not None:
            self._users -= Counter([adapter])
