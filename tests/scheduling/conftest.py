import random

import pytest


@pytest.fixture(autouse=True)
def seeded():
    state = random.getstate()
    random.seed(1)
    yield
    random.setstate(state)


@pytest.fixture
def draw(monkeypatch):
    """`draw(u)` fixes the outcome of every random draw."""
    return lambda u: monkeypatch.setattr(random, "random", lambda: u)
