import os

import pytest


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    """`config_file(text)` writes llmproxy.yaml in the working directory, and no LLMPROXY_* is set."""
    for name in [name for name in os.environ if name.startswith("LLMPROXY_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "llmproxy.yaml").write_text(text, encoding="utf-8")
        return "llmproxy.yaml"

    return write
