"""Runs helm on the shipped chart, with none of the machine's own settings."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.programs import require

CHART = Path(__file__).parents[2] / "config" / "helm"


class HelmError(Exception):
    pass


class Helm:
    def __init__(self, folder):
        self._folder = folder

    def run(self, *arguments, values=None):
        """With no `--kubeconfig` among the arguments, it knows no cluster."""
        environ = {"PATH": os.environ["PATH"], "HOME": str(self._folder)}
        command = [require("helm"), *map(str, arguments), "--values", "-"]
        text = values if isinstance(values, str) else json.dumps(values or {})
        done = subprocess.run(command, input=text, env=environ, capture_output=True, text=True, check=False)
        if done.returncode:
            raise HelmError(done.stdout + done.stderr)
        return done.stdout + done.stderr

    def render(self, values=None, *flags, release="llmproxy"):
        """Gives the objects by kind and name."""
        text = self.run("template", release, CHART, "--namespace", "llm", *flags, values=values)
        return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


@pytest.fixture
def helm(tmp_path):
    return Helm(tmp_path)
