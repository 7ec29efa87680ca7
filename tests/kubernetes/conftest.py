import pytest

from llmproxy.kubernetes import kubeconfig
from tests.support.helm import helm  # noqa: F401
from tests.support.kubernetes import cluster  # noqa: F401


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    """Keeps every test away from any cluster that the machine knows."""
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
