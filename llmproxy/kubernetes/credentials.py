"""Turns a cluster and a user into what a request needs: a TLS context, a token and their expiry."""

import asyncio
import base64
import contextlib
import math
import os
import signal
import ssl
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import orjson
from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from llmproxy.config.tls import empty_client_context
from llmproxy.kubernetes.errors import KubernetesError
from llmproxy.kubernetes.kubeconfig import Cluster, ExecPlugin, Settings, User, find_settings

# The kubelet replaces a token at least two minutes before it expires, so a minute is soon enough.
REREAD_AFTER = 60.0
EXEC_TIMEOUT = 30.0
_EXPIRY_MARGIN = 10.0


@dataclass(frozen=True)
class Credentials:
    cluster: Cluster
    namespace: str
    tls: ssl.SSLContext
    token: str = field(repr=False)
    expires_at: float  # This is wall-clock time, because exec plugins state their expiry in it.


class _ExecStatus(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: AwareDatetime | None = None


class _ExecCredential(BaseModel):
    status: _ExecStatus


async def load_credentials(kubeconfig: Path | None, context: str | None) -> Credentials:
    try:
        settings = await asyncio.to_thread(find_settings, kubeconfig, context)
        # As in kubectl, a user's own token or certificate wins, and its plugin is then not run at all.
        plugin = None if settings.user.has_own_credentials else settings.user.exec
        issued = await _run_plugin(plugin, settings.cluster) if plugin else None
        return await asyncio.to_thread(_assemble, settings, issued)
    except (ssl.SSLError, UnicodeError) as error:
        raise KubernetesError(
            f"a Kubernetes certificate, key or token is damaged or encrypted: {error}"
        ) from None
    except OSError as error:
        raise KubernetesError(f"cannot read the Kubernetes credentials: {error}") from None


def _assemble(settings: Settings, issued: _ExecStatus | None) -> Credentials:
    """Combines the kubeconfig with what its exec plugin issued, if it has one. It blocks."""
    user = settings.user
    if issued:
        token = issued.token.strip()
        expiry = issued.expiration_timestamp
        expires_at = expiry.timestamp() - _EXPIRY_MARGIN if expiry else math.inf
    else:
        token = _own_token(user)
        expires_at = time.time() + REREAD_AFTER
    if not (token.isascii() and token.isprintable()):
        raise KubernetesError("the Kubernetes token has characters that no HTTP header can carry; replace it")
    tls = _tls_context(settings.cluster)
    _load_client_certificate(tls, user, issued or _ExecStatus())
    return Credentials(settings.cluster, settings.namespace, tls, token, expires_at)


def _own_token(user: User) -> str:
    """As in kubectl, the file wins while it can be read, because it is the one that rotates."""
    try:
        return _read_if_set(user.token_file).strip() or user.token.strip()
    except OSError:
        if not user.token:
            raise
        return user.token.strip()


def _load_client_certificate(tls: ssl.SSLContext, user: User, issued: _ExecStatus) -> None:
    certificate = (
        issued.client_certificate_data
        or user.client_certificate_data
        or _read_if_set(user.client_certificate)
    )
    if not certificate:
        return
    key = issued.client_key_data or user.client_key_data or _read_if_set(user.client_key)
    # `ssl` loads a key only from a file. Only our user can read this one, and it is deleted at once.
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(f"{certificate}\n{key}")
        file.flush()
        tls.load_cert_chain(file.name, password="")  # Without a password, OpenSSL would prompt for one.


def _read_if_set(path: str) -> str:
    return Path(path).read_text() if path else ""


def _ca_certificates(cluster: Cluster) -> str:
    return cluster.certificate_authority_data or _read_if_set(cluster.certificate_authority)


def _tls_context(cluster: Cluster) -> ssl.SSLContext:
    tls = empty_client_context()
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    elif authority := _ca_certificates(cluster):
        tls.load_verify_locations(cadata=authority)
    else:
        tls.load_default_certs()
    return tls


def _plugin_environment(plugin: ExecPlugin, cluster: Cluster) -> dict[str, str]:
    spec: dict[str, object] = {"interactive": False}
    if plugin.provide_cluster_info:
        authority = base64.b64encode(_ca_certificates(cluster).encode()).decode()
        details = {
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": authority,
            "proxy-url": cluster.proxy_url,
            "config": cluster.plugin_config,
        }
        spec["cluster"] = {name: value for name, value in details.items() if value}
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    # The cluster's `config` is any YAML, which has keys and values that JSON lacks.
    info = orjson.dumps(request, default=str, option=orjson.OPT_NON_STR_KEYS).decode()
    return {
        **os.environ,
        **{each.name: each.value for each in plugin.env or ()},
        "KUBERNETES_EXEC_INFO": info,
    }


async def _run_plugin(plugin: ExecPlugin, cluster: Cluster) -> _ExecStatus:
    what = f"the kubeconfig's exec plugin {plugin.command}"
    environment = await asyncio.to_thread(_plugin_environment, plugin, cluster)
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args or (),
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise KubernetesError(f"{what} cannot be run ({error.strerror}); install it") from None
    try:
        output, errors = await asyncio.wait_for(process.communicate(), EXEC_TIMEOUT)
    except TimeoutError:
        raise KubernetesError(f"{what} took over {EXEC_TIMEOUT:g} s; does it wait for a login?") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        stderr_tail = " ".join(errors.decode(errors="replace").split())[-300:]
        raise KubernetesError(f"{what} exited with {process.returncode}: {stderr_tail}")
    try:
        return _ExecCredential.model_validate_json(output).status
    except ValidationError:
        raise KubernetesError(f"{what} did not print an ExecCredential") from None
