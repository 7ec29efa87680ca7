"""Finds the cluster and the user: in a kubeconfig, or in the pod's service account. All of it blocks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import AfterValidator, Base64Str, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo

from llmproxy.kubernetes.errors import KubernetesError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


def _resolve_path(path: str, info: ValidationInfo) -> str:
    """A path is relative to the folder of its kubeconfig, which is the context of the validation."""
    return str(info.context / path) if path and isinstance(info.context, Path) else path


def _resolve_command(command: str, info: ValidationInfo) -> str:
    """A bare name is left to be found on PATH, as kubectl leaves it."""
    return _resolve_path(command, info) if "/" in command else command


_File = Annotated[str, AfterValidator(_resolve_path)]


class _Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), populate_by_name=True, coerce_numbers_to_str=True
    )


class Extension(_Section):
    name: str = ""
    extension: Any = Field(None, repr=False)


class Cluster(_Section):
    server: str
    certificate_authority: _File = ""
    certificate_authority_data: Base64Str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = Field("", repr=False)
    extensions: list[Extension] | None = None

    @property
    def plugin_config(self) -> Any:
        """Gives what an exec plugin is told about this cluster, such as an audience."""
        return next((each.extension for each in self.extensions or () if each.name == _EXEC_EXTENSION), None)


class Variable(_Section):
    name: str
    value: str = Field(repr=False)


class ExecPlugin(_Section):
    command: Annotated[str, AfterValidator(_resolve_command)]
    args: list[str] | None = None
    env: list[Variable] | None = None
    api_version: str = Field(alias="apiVersion")
    provide_cluster_info: bool = Field(False, alias="provideClusterInfo")


class User(_Section):
    token: str = Field("", repr=False)
    token_file: _File = Field("", alias="tokenFile")
    client_certificate: _File = ""
    client_certificate_data: Base64Str = ""
    client_key: _File = ""
    client_key_data: Base64Str = Field("", repr=False)
    exec: ExecPlugin | None = None

    @property
    def has_own_credentials(self) -> bool:
        has_certificate = self.client_certificate or self.client_certificate_data
        has_key = self.client_key or self.client_key_data
        return bool(self.token or self.token_file or (has_certificate and has_key))


class _Context(_Section):
    cluster: str
    user: str = ""
    namespace: str = ""


@dataclass(frozen=True)
class Settings:
    cluster: Cluster
    user: User
    namespace: str


_Document = tuple[Path, dict[str, Any]]
_S = TypeVar("_S", bound=_Section)


def find_settings(kubeconfig: Path | None, context: str | None) -> Settings:
    """Tries the given file, $KUBECONFIG, the pod's service account and ~/.kube/config, in that order."""
    listed = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
    if not (kubeconfig or listed or context) and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return _in_cluster()
    paths = [kubeconfig] if kubeconfig else listed or [Path(os.path.expanduser("~/.kube/config"))]
    documents = [(path, _read(path)) for path in paths if path.exists()]
    if not documents:
        missing = " or ".join(map(str, paths))
        raise KubernetesError(f"there is no kubeconfig at {missing}; set `kubeconfig`, or run in a pod")
    name = context or next(filter(None, (each.get("current-context") for _, each in documents)), None)
    if not name:
        raise KubernetesError(f"{documents[0][0]} has no current-context; set `context`")
    chosen = _find_entry(documents, "context", name, _Context)
    user = _find_entry(documents, "user", chosen.user, User) if chosen.user else User.model_validate({})
    cluster = _find_entry(documents, "cluster", chosen.cluster, Cluster)
    return Settings(cluster, user, chosen.namespace or "default")


def _in_cluster() -> Settings:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not (SERVICE_ACCOUNT / "token").exists():
        raise KubernetesError(f"{SERVICE_ACCOUNT} has no token; set automountServiceAccountToken on the pod")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return Settings(
        Cluster.model_validate({"server": server, "certificate-authority": str(SERVICE_ACCOUNT / "ca.crt")}),
        User.model_validate({"tokenFile": str(SERVICE_ACCOUNT / "token")}),
        (SERVICE_ACCOUNT / "namespace").read_text().strip(),
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        document = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        # The library's own message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else path
        raise KubernetesError(f"{where} is not valid YAML; check it with `kubectl config view`") from None
    if not isinstance(document, dict):
        raise KubernetesError(f"{path} is not a kubeconfig; check the path")
    return document


def _find_entry(documents: Sequence[_Document], kind: str, name: str, model: type[_S]) -> _S:
    """As in kubectl, the first file that has the name wins, and paths are relative to that file."""
    known = []
    for path, document in documents:
        entries = document.get(f"{kind}s")
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict):
                if str(entry.get("name")) == str(name):
                    return _validate(entry.get(kind) or {}, model, path, f"{path}: the {kind} {name!r}")
                known.append(str(entry.get("name")))
    raise KubernetesError(f"{documents[0][0]} has no {kind} {name!r}; it has: {', '.join(known) or 'none'}")


def _validate(body: Any, model: type[_S], path: Path, where: str) -> _S:
    # These keys are refused, because ignoring them would connect as somebody other than the file says.
    for key in ("auth-provider", "username", "as"):
        if isinstance(body, dict) and body.get(key):
            raise KubernetesError(f"{where} has `{key}`; use a token, a client certificate or an exec plugin")
    try:
        return model.model_validate(body, context=path.absolute().parent)
    except ValidationError as error:
        first = error.errors()[0]
        raise KubernetesError(f"{where}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
