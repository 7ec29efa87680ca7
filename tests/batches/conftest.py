import pytest

from llmproxy.batches import feeder, run, service
from tests.resume.conftest import sim  # noqa: F401
from tests.support.valkey import valkey  # noqa: F401
from tests.support.workers import with_workers  # noqa: F401


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(feeder, "_PAUSE", 0.05)
    monkeypatch.setattr(feeder, "_MOST_FAILURES", 3)
    monkeypatch.setattr(run, "_BEAT", 0.05)
    monkeypatch.setattr(run, "_REVOKED_AFTER", 0.1)
    monkeypatch.setattr(service, "_BUSY_SCAN", 0.05)
    monkeypatch.setattr(service, "_IDLE_SCAN", 0.05)
    monkeypatch.setattr(service, "_ABANDONED_AFTER", 0.5)
