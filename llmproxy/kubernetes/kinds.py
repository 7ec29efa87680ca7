"""Finds where the API serves a kind that can be scaled, as `kubectl scale` does."""

import asyncio
from types import MappingProxyType
from typing import NamedTuple

from llmproxy.kubernetes.api import Json, KubernetesApi
from llmproxy.kubernetes.errors import KubernetesError

_GROUPS_AT_ONCE = 8
_NOT_FOUND = 404


class Resource(NamedTuple):
    api_version: str  # Such as apps/v1. The core group's is v1.
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def scale_path(self, namespace: str, name: str) -> str:
        return f"{_root(self.api_version)}/namespaces/{namespace}/{self.plural}/{name}/scale"


# These need no search, and they win over a custom kind of the same name.
_BUILT_IN = MappingProxyType(
    {"deployment": Resource("apps/v1", "deployments"), "statefulset": Resource("apps/v1", "statefulsets")}
)


async def find_scalable(api: KubernetesApi, kind: str, api_version: str | None) -> Resource:
    """Searches `api_version`, or else every group. Any user may read these lists, so it needs no Role."""
    if api_version is None and kind.lower() in _BUILT_IN:
        return _BUILT_IN[kind.lower()]
    try:
        if api_version:
            return _choose(kind, {api_version: await _resources(api, api_version)}, api_version)
        return await _search_all_groups(api, kind)
    except (AttributeError, KeyError, TypeError) as error:
        raise KubernetesError(f"the Kubernetes API sent a malformed list of kinds: {error!r}") from None


async def _search_all_groups(api: KubernetesApi, kind: str) -> Resource:
    groups = (await api.get("/apis"))["groups"]
    versions = ["v1", *(version["groupVersion"] for group in groups for version in group["versions"])]
    slots = asyncio.Semaphore(_GROUPS_AT_ONCE)
    failures: list[KubernetesError] = []

    async def read(version: str) -> list[Json]:
        async with slots:
            try:
                return await _resources(api, version)
            except KubernetesError as error:
                # Many clusters have a broken extension, such as a metrics server that is down.
                failures.append(error)
                return []

    served = dict(zip(versions, await asyncio.gather(*map(read, versions)), strict=True))
    try:
        return _choose(kind, served, "the cluster")
    except KubernetesError as error:
        if not failures:
            raise
        # The kind may be in a group that could not be read, so this is no proof that it is missing.
        raise KubernetesError(f"{error}; also, {failures[0]}", failures[0].status) from None


async def _resources(api: KubernetesApi, api_version: str) -> list[Json]:
    try:
        resources: list[Json] = (await api.get(_root(api_version)))["resources"] or []
    except KubernetesError as error:
        if error.status == _NOT_FOUND:
            return []
        raise
    return resources


def _choose(kind: str, served: dict[str, list[Json]], where: str) -> Resource:
    """`served` has the resources of each API version, with a group's preferred version first."""
    is_known = False
    by_group: dict[str, Resource] = {}
    for api_version, resources in served.items():
        names = {resource["name"] for resource in resources}
        for resource in resources:
            if _is_called(resource, kind):
                is_known = True
                if resource["namespaced"] and f"{resource['name']}/scale" in names:
                    found = Resource(api_version, resource["name"])
                    by_group.setdefault(found.group, found)
    if len(by_group) == 1:
        return next(iter(by_group.values()))
    if by_group:
        choices = " or ".join(sorted(found.api_version for found in by_group.values()))
        problem = f"several groups have the kind {kind}; set `api_version` to {choices}"
    elif is_known:
        problem = f"the kind {kind} has no `scale` subresource in a namespace; name a workload that has one"
    else:
        problem = f"{where} has no kind {kind}; compare `kind` and `api_version` with `kubectl api-resources`"
    raise KubernetesError(problem, _NOT_FOUND)


def _is_called(resource: Json, name: str) -> bool:
    """As for kubectl, the plural and the short names stand for the kind too."""
    is_subresource = "/" in resource["name"]
    names = (resource["kind"].lower(), resource["name"], *resource.get("shortNames", ()))
    return not is_subresource and name.lower() in names


def _root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
