"""Reads the fixtures that `generate.py` recorded, and compares today's product with them."""

import json
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent / "fixtures"


def recorded(name):
    """Gives each release's recording of this name, by the release's commit."""
    return {
        path.parent.name: json.loads(path.read_text()) for path in sorted(FIXTURES.glob(f"*/{name}.json"))
    }


def broken_promises(released, today, path=()):
    """Lists what was lost or changed. A mapping may gain keys, and a list may gain items."""
    place = " > ".join(path)
    if isinstance(released, dict) and isinstance(today, dict):
        problems = [f"{place}: {key} is gone" for key in released if key not in today]
        for key in released:
            if key in today:
                problems += broken_promises(released[key], today[key], (*path, key))
        return problems
    if isinstance(released, list) and isinstance(today, list):
        return [f"{place}: {item} is gone" for item in released if item not in today]
    if released == "(required)":
        return []  # A config that gave the key still works if the key has become optional.
    return [] if released == today else [f"{place}: was {released!r}, is {today!r}"]
