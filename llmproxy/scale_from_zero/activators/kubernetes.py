"""Scales a Deployment or a StatefulSet through its `scale` subresource."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from llmproxy.config.values import ConfigPath, Count, Name
from llmproxy.kubernetes.api import KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError
from llmproxy.scale_from_zero.activators.contract import ActivationError
from llmproxy.scale_from_zero.activators.contract import ActivationTarget as Site

_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
_NOT_OURS_TO_SCALE = (403, 404)


class KubernetesActivator:
    def __init__(
        self,
        *,
        name: str,
        kind: Literal["Deployment", "StatefulSet"] = "Deployment",
        replicas: Count = 1,
        namespace: str | None = None,
        kubeconfig: ConfigPath | None = None,
        context: Name | None = None,
    ) -> None:
        for key, value in (("name", name), ("namespace", namespace)):
            if value is not None and not _NAME.fullmatch(value):
                raise ValueError(f"{value!r} is not a {key}; write one, in lower case, digits and dashes")
        self._name, self._kind, self._replicas, self._namespace = name, kind, replicas, namespace
        self._api = KubernetesApi(kubeconfig, context)

    async def up(self, site: Site) -> None:
        with self._explained():
            # Never down: someone else may have scaled it further.
            if await self._wanted() < self._replicas:
                await self._scale(self._replicas)

    async def down(self, site: Site) -> None:
        with self._explained():
            await self._scale(0)

    async def is_up(self, site: Site) -> bool:
        with self._explained():
            try:
                return await self._wanted() > 0
            except KubernetesError as error:
                if error.status in _NOT_OURS_TO_SCALE:
                    return False
                raise

    async def _wanted(self) -> int:
        scale = await self._api.get(await self._path())
        return int((scale.get("spec") or {}).get("replicas", 0))  # the API leaves out a 0

    async def _scale(self, replicas: int) -> None:
        await self._api.patch(await self._path(), {"spec": {"replicas": replicas}})

    async def _path(self) -> str:
        namespace = self._namespace or await self._api.namespace()
        return f"/apis/apps/v1/namespaces/{namespace}/{self._kind.lower()}s/{self._name}/scale"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except KubernetesError as error:
            why = f"answered with status {error.status}" if error.status else "could not be reached"
            raise ActivationError(f"the Kubernetes API {why}", str(error)) from None
