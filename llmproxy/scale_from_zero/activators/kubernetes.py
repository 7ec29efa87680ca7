"""Scales a workload of any kind through its `scale` subresource."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from llmproxy.config.values import ConfigPath, Count, Name
from llmproxy.kubernetes.api import KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError
from llmproxy.kubernetes.kinds import Resource, find_scalable
from llmproxy.scale_from_zero.activators.contract import ActivationError, ActivationTarget

_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
_KIND = re.compile(r"[A-Za-z][-A-Za-z0-9]{0,62}")
_API_VERSION = re.compile(rf"({_NAME.pattern}/)?v[a-z0-9]{{1,62}}")
_FORBIDDEN = 403
_MISSING = 404


class KubernetesActivator:
    def __init__(
        self,
        *,
        name: str,
        kind: str = "Deployment",
        api_version: str | None = None,
        replicas: Count = 1,
        namespace: str | None = None,
        kubeconfig: ConfigPath | None = None,
        context: Name | None = None,
    ) -> None:
        for key, value in (("name", name), ("namespace", namespace)):
            if value is not None and not _NAME.fullmatch(value):
                raise ValueError(f"{value!r} is not a {key}; write one, in lower case, digits and dashes")
        if not _KIND.fullmatch(kind):
            raise ValueError(
                f"{kind!r} is not a kind; write one such as LeaderWorkerSet, and its group in `api_version`"
            )
        if api_version is not None and not _API_VERSION.fullmatch(api_version):
            raise ValueError(
                f"{api_version!r} is not an API version; write one such as leaderworkerset.x-k8s.io/v1"
            )
        self._name = name
        self._kind = kind
        self._api_version = api_version
        self._resource: Resource | None = None
        self._replicas = replicas
        self._namespace = namespace
        self._api = KubernetesApi(kubeconfig, context)

    async def up(self, target: ActivationTarget) -> None:
        with self._translated_errors():
            # The count is only ever raised here, because an autoscaler may have set a higher one.
            if await self._desired_replicas() < self._replicas:
                await self._scale(self._replicas)

    async def down(self, target: ActivationTarget) -> None:
        with self._translated_errors():
            await self._scale(0)

    async def is_up(self, target: ActivationTarget) -> bool:
        with self._translated_errors():
            try:
                return await self._desired_replicas() > 0
            except KubernetesError as error:
                if error.status in (_FORBIDDEN, _MISSING):
                    return False
                raise

    async def check(self, target: ActivationTarget) -> None:
        """Fails as `up` would, but changes nothing: the server authorizes a dry run like a real patch."""
        with self._translated_errors():
            changes = {"spec": {"replicas": max(await self._desired_replicas(), self._replicas)}}
            await self._api.patch(await self._path(), changes, {"dryRun": "All"})

    async def _desired_replicas(self) -> int:
        scale = await self._api.get(await self._path())
        return int((scale.get("spec") or {}).get("replicas", 0))  # The API leaves out a count of 0.

    async def _scale(self, replicas: int) -> None:
        await self._api.patch(await self._path(), {"spec": {"replicas": replicas}})

    async def _path(self) -> str:
        namespace = self._namespace or await self._api.namespace()
        self._resource = self._resource or await find_scalable(self._api, self._kind, self._api_version)
        return self._resource.scale_path(namespace, self._name)

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except KubernetesError as error:
            why = f"answered with status {error.status}" if error.status else "could not be reached"
            detail = str(error)
            if self._resource and error.status == _FORBIDDEN:
                resource = f"{self._resource.plural}/scale in the API group {self._resource.group!r}"
                detail += f", with `get` and `patch` on {resource}"
            if self._resource and error.status == _MISSING:
                detail += "; check the activator's `kind`, `name` and `namespace`"
                self._resource = None  # An upgrade may have moved the kind to another version.
            raise ActivationError(f"the Kubernetes API {why}", detail) from None
