"""Runs the services of docker-compose.yml as local processes, for want of a Docker engine.

Each container gets an address in 127.0.0.0/8, and its names go into a name server that the test owns.
Commands, variables and mounted files are the stack's own. Only addresses, ports and paths are replaced.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tests.support.programs import free_port, require

ROOT = Path(__file__).parents[2]


def resolved_services(*profiles, **variables):
    return resolved_stack(*profiles, **variables)["services"]


def resolved_stack(*profiles, **variables):
    """As Compose itself reads them, without the variables and the .env file of whoever runs the tests."""
    flags = [f"--profile={profile}" for profile in profiles]
    command = [require("docker-compose"), "--env-file", os.devnull, *flags, "config", "--format", "json"]
    environ = {"PATH": os.environ["PATH"], **variables}
    done = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@dataclass
class Container:
    host: str
    process: subprocess.Popen
    log: Path


class LocalStack:
    def __init__(self, services, dns, folder):
        self.services, self.containers = services, defaultdict(list)
        self.ports = {port: free_port() for port in (8080, 8081, 6379)}
        self._dns, self._folder, self._numbers = dns, folder, count(2)

    def up(self, name):
        for needed in self.services[name].get("depends_on", ()):
            self.up(needed)
        if not self.containers[name]:
            self.scale(name, self.services[name].get("deploy", {}).get("replicas", 1))

    def scale(self, name, replicas):
        running = self.containers[name]
        while len(running) < replicas:
            running.append(self._start(self.services[name]))
        while len(running) > replicas:
            _remove(running.pop())
        self._publish_names()

    def down(self):
        for name in list(self.containers):
            self.scale(name, 0)

    def addresses(self, name, port=8080):
        return [f"{container.host}:{self.ports[port]}" for container in self.containers[name]]

    def assert_running(self):
        for containers in self.containers.values():
            for container in containers:
                assert container.process.poll() is None, container.log.read_text()

    def passes_healthcheck(self, name):
        _, _, *arguments = self.services[name]["healthcheck"]["test"]
        host = self.containers[name][0].host
        command = [sys.executable, *(self._localize(word, host) for word in arguments)]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def _publish_names(self):
        records = defaultdict(list)
        for name, containers in self.containers.items():
            network = self.services[name]["networks"]["default"] or {}
            for alias in (name, *network.get("aliases", ())):
                records[f"{alias}.", "A"] += [container.host for container in containers]
        self._dns.records = dict(records)

    def _start(self, service):
        host = f"127.0.8.{next(self._numbers)}"
        root = self._folder / host
        root.mkdir()
        words = [self._localize(word, host) for word in service["command"]]
        for volume in service.get("volumes", ()):
            if volume["type"] != "bind":
                continue
            mounted = shutil.copytree(volume["source"], root / Path(volume["target"]).name)
            for file in mounted.iterdir():
                file.write_text(self._localize(file.read_text().replace("/tmp/", f"{root}/"), host))
            words = [word.replace(volume["target"], str(mounted)) for word in words]
        if "build" in service:
            command = [sys.executable, "-m", *image_entrypoint(), *words]
        else:
            program, *arguments = [*(service.get("entrypoint") or ()), *words]
            command = [require(program), *arguments]
        environ = {"PATH": os.environ["PATH"], "XDG_STATE_HOME": str(root), **service.get("environment", {})}
        with (root / "log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=root, env=environ, stdout=log, stderr=log, start_new_session=True
            )
        return Container(host, process, root / "log")

    def _localize(self, text, host):
        text = re.sub(r"\b(8080|8081|6379)\b", lambda port: str(self.ports[int(port[0])]), text)
        text = re.sub(r"0\.0\.0\.0|localhost", host, text)
        # No name may reach the machine's resolver.
        text = text.replace("type: dns,", f"type: dns, nameservers: ['{self._dns.address}'],")
        text = text.replace("resolver 127.0.0.11", f"resolver {self._dns.address}")
        return re.sub(r"(?<=redis://)[\w-]+", lambda name: self.containers[name[0]][0].host, text)


def image_entrypoint():
    return json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text())[1])


def _remove(container):
    with suppress(ProcessLookupError):
        os.killpg(container.process.pid, signal.SIGKILL)
    container.process.wait()
