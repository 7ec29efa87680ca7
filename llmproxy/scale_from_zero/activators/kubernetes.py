"""Scales a Deployment or a StatefulSet through its `scale` subresource."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from llmproxy.config.values import ConfigPath, Count, Name
from llmproxy.kubernetes.api import KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError
from llmproxy.scale_from_zero.activators.contract import ActivationError, ActivationTarget

_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
_FORBIDDEN_OR_MISSING = (403, 404)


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
        self._name = name
        self._kind = kind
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
                if error.status in _FORBIDDEN_OR_MISSING:
                    return False
                raise

    async def _desired_replicas(self) -> int:
        scale = await self._api.get(await self._path())
        return int((scale.get("spec") or {}).get("replicas", 0))  # The API leaves out a count of 0.

    async def _scale(self, replicas: int) -> None:
        await self._api.patch(await self._path(), {"spec": {"replicas": replicas}})

    async def _path(self) -> str:
        namespace = self._namespace or await self._api.namespace()
        return f"/apis/apps/v1/namespaces/{namespace}/{self._kind.lower()}s/{self._name}/scale"

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except KubernetesError as error:
            why = f"answered with status {error.status}" if error.status else "could not be reached"
            raise ActivationError(f"the Kubernetes API {why}", str(error)) from None
