"""Merges the model lists of a pool's endpoints. A change costs as much as the one list that changed."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.model_list import ListedModel


class MergedModels:
    def __init__(self) -> None:
        # It also has the names that no endpoint lists any more, until `forget_unlisted`.
        self.by_name: dict[str, ListedModel] = {}
        self.unlisted: set[str] = set()
        self._lists: dict[Endpoint, Mapping[str, ListedModel]] = {}
        self._listings: dict[str, dict[int, dict[Endpoint, ListedModel]]] = {}  # By name and context length.
        self._lengths = Counter[int]()  # How many names have each context length.
        self._order: list[str] | None = None

    @property
    def is_any_listed(self) -> bool:
        return bool(self._listings)

    @property
    def shortest_context(self) -> float:
        return min(filter(None, self._lengths), default=math.inf)

    def update(self, endpoint: Endpoint, models: Mapping[str, ListedModel] | None) -> None:
        earlier = self._lists.pop(endpoint, {})
        if models:
            self._lists[endpoint] = models
        if models is earlier:
            return
        self._order = None
        for name, model in earlier.items():
            self._remove(endpoint, name, model.max_tokens or 0)
        for name, model in (models or {}).items():
            self._add(endpoint, name, model)
        for name in chain(models or (), earlier):
            self._choose(name)

    def forget_unlisted(self) -> None:
        for name in self.unlisted:
            del self.by_name[name]
        self.unlisted.clear()
        self._order = None

    def names(self, endpoints: Iterable[Endpoint]) -> list[str]:
        """Follows the order of `endpoints` and not of their answers, since clients take the first model."""
        if self._order is None:
            lists = (self._lists.get(endpoint, ()) for endpoint in endpoints)
            self._order = list(dict.fromkeys(chain(*lists, self.by_name)))
        return self._order

    def _add(self, endpoint: Endpoint, name: str, model: ListedModel) -> None:
        by_length = self._listings.setdefault(name, {})
        length = model.max_tokens or 0
        if length not in by_length:
            by_length[length] = {}
            self._lengths[length] += 1
        by_length[length][endpoint] = model

    def _remove(self, endpoint: Endpoint, name: str, length: int) -> None:
        by_length = self._listings[name]
        del by_length[length][endpoint]
        if by_length[length]:
            return
        del by_length[length]
        self._lengths[length] -= 1
        if not self._lengths[length]:
            del self._lengths[length]
        if not by_length:
            del self._listings[name]

    def _choose(self, name: str) -> None:
        """Clients read the context length from the list, and the longest one can be served."""
        if by_length := self._listings.get(name):
            self.by_name[name] = next(reversed(by_length[max(by_length)].values()))
            self.unlisted.discard(name)
        else:
            self.unlisted.add(name)
