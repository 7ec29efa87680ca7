"""Endpoints from the Ready pods that a label selector matches."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Literal

from llmproxy.config.values import ConfigPath, Name
from llmproxy.discovery.contract import DiscoveryFailure
from llmproxy.discovery.entries import Port, Scheme
from llmproxy.kubernetes.api import Json, KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError
from llmproxy.kubernetes.reflector import Reflector
from llmproxy.protocol.endpoint_spec import EndpointSpec

_VLLM_PORT = 8000
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


class KubernetesDiscovery:
    def __init__(
        self,
        *,
        namespace: str | None = None,
        selector: str,
        ports: list[Port] | None = None,
        kubeconfig: ConfigPath | None = None,
        context: Name | None = None,
        scheme: Scheme = "http",
        hostname: Literal["pod", "node"] = "pod",
    ) -> None:
        if namespace is not None and not _NAMESPACE.fullmatch(namespace):
            raise ValueError(
                f"{namespace!r} is not a namespace; write one name, in lower case, digits and dashes"
            )
        if not selector.strip():
            raise ValueError("an empty `selector` would match every pod; write one such as app=vllm")
        if ":" in selector:
            raise ValueError(
                f"{selector!r} is not a label selector; write it as for kubectl -l: app=vllm,tier=gpu"
            )
        self.ports = [_VLLM_PORT] if ports is None else ports
        if not self.ports or len(set(self.ports)) < len(self.ports):
            raise ValueError("`ports` must list each of a pod's ports once, such as [8000] or [8000, 8001]")
        self.namespace = namespace
        self.selector = selector.strip()
        self.kubeconfig = kubeconfig
        self.context = context
        self.tls = scheme == "https"
        self.hostname = hostname

    def __str__(self) -> str:
        return f"kubernetes pods {self.selector}" + (f" in {self.namespace}" if self.namespace else "")

    async def watch(self) -> AsyncIterator[Sequence[EndpointSpec] | DiscoveryFailure]:
        api = KubernetesApi(self.kubeconfig, self.context)
        pods = Reflector(api, "pods", self.namespace, self.selector, self._endpoints)
        reported = None
        async with aclosing(pods.follow()) as updates:
            async for update in updates:
                if isinstance(update, KubernetesError):
                    reported = None  # The next set is yielded even if unchanged, to show the recovery.
                    yield DiscoveryFailure(str(update))
                elif update != reported:
                    reported = update
                    yield tuple(spec for name in sorted(update) for spec in update[name])

    def _endpoints(self, pod: Json) -> Sequence[EndpointSpec] | None:
        """A pod's endpoints depend on nothing but that pod, so the order of events cannot matter."""
        metadata = pod["metadata"]
        spec = pod.get("spec") or {}
        status = pod.get("status") or {}
        ready = any(
            each["type"] == "Ready" and each["status"] == "True" for each in status.get("conditions") or ()
        )
        if not ready or not status.get("podIP") or metadata.get("deletionTimestamp"):
            return None
        # A StatefulSet gives each pod a hostname of its own, which hides that pods share a node.
        own_hostname = spec.get("hostname") if self.hostname == "pod" else None
        return tuple(
            EndpointSpec(
                status["podIP"],
                port,
                name=f"{metadata['name']}-rank-{rank}" if len(self.ports) > 1 else metadata["name"],
                tls=self.tls,
                labels=metadata.get("labels") or {},
                hostname=own_hostname or spec.get("nodeName") or "",
            )
            for rank, port in enumerate(self.ports)
        )
