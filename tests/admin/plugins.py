"""Plugins that the tests name in a config."""

from dataclasses import dataclass


class Broken:
    def score(self, request, candidates):
        raise ZeroDivisionError


@dataclass
class AllBut:
    name: str
    token: str = ""

    def filter(self, request, candidates):
        return [endpoint for endpoint in candidates if endpoint.name != self.name]
