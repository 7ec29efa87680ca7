"""Turns a cluster and a user into what a request needs: a TLS context and a token, good for a while."""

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

from llmproxy.kubernetes.errors import KubernetesError
from llmproxy.kubernetes.kubeconfig import Cluster, ExecPlugin, Settings, find_settings

# The kubelet replaces a token at least two minutes before it expires.
REREAD_AFTER = 60.0
EXEC_TIMEOUT = 30.0
_EXPIRY_MARGIN = 10.0


@dataclass(frozen=True)
class Credentials:
    cluster: Cluster
    namespace: str
    tls: ssl.SSLContext
    token: str = field(repr=False)
    good_until: float  # on the wall clock, in which exec plugins state their expiry


class _Issued(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: AwareDatetime | None = None


class _ExecCredential(BaseModel):
    status: _Issued


async def load_credentials(kubeconfig: Path | None, context: str | None) -> Credentials:
    try:
        settings = await asyncio.to_thread(find_settings, kubeconfig, context)
        issued = await _run_plugin(settings.user.exec, settings.cluster) if settings.user.exec else None
        return await asyncio.to_thread(_assemble, settings, issued)
    except (ssl.SSLError, UnicodeError) as error:
        raise KubernetesError(
            f"a Kubernetes certificate, key or token is damaged or encrypted: {error}"
        ) from None
    except OSError as error:
        raise KubernetesError(f"cannot read the Kubernetes credentials: {error}") from None


def _assemble(settings: Settings, issued: _Issued | None) -> Credentials:
    user = settings.user
    if issued:
        token, certificate, key = issued.token, issued.client_certificate_data, issued.client_key_data
        expiry = issued.expiration_timestamp
        good_until = expiry.timestamp() - _EXPIRY_MARGIN if expiry else math.inf
    else:
        token = _text(user.token_file) or user.token
        certificate, key = "", ""
        good_until = time.time() + REREAD_AFTER
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise KubernetesError("the Kubernetes token has characters that no HTTP header can carry; replace it")
    tls = _trust(settings.cluster)
    if certificate := certificate or user.client_certificate_data or _text(user.client_certificate):
        key = key or user.client_key_data or _text(user.client_key)
        # `ssl` loads a key only from a file. This one is private to us, and gone at once.
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(f"{certificate}\n{key}")
            file.flush()
            tls.load_cert_chain(file.name, password="")  # with no password OpenSSL would prompt for one
    return Credentials(settings.cluster, settings.namespace, tls, token, good_until)


def _text(path: str) -> str:
    return Path(path).read_text() if path else ""


def _authority(cluster: Cluster) -> str:
    return cluster.certificate_authority_data or _text(cluster.certificate_authority)


def _trust(cluster: Cluster) -> ssl.SSLContext:
    # Not create_default_context: from Python 3.13 its strict mode refuses the CAs of many older clusters.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    elif authority := _authority(cluster):
        tls.load_verify_locations(cadata=authority)
    else:
        tls.load_default_certs()
    return tls


def _plugin_environment(plugin: ExecPlugin, cluster: Cluster) -> dict[str, str]:
    spec: dict[str, object] = {"interactive": False}
    if plugin.provide_cluster_info:
        authority = base64.b64encode(_authority(cluster).encode()).decode()
        spec["cluster"] = {"server": cluster.server, "certificate-authority-data": authority}
    info = orjson.dumps({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}).decode()
    return {
        **os.environ,
        **{each.name: each.value for each in plugin.env or ()},
        "KUBERNETES_EXEC_INFO": info,
    }


async def _run_plugin(plugin: ExecPlugin, cluster: Cluster) -> _Issued:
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
        output, complaint = await asyncio.wait_for(process.communicate(), EXEC_TIMEOUT)
    except TimeoutError:
        raise KubernetesError(f"{what} took over {EXEC_TIMEOUT:g} s; does it wait for a login?") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    if process.returncode:
        said = " ".join(complaint.decode(errors="replace").split())[-300:]
        raise KubernetesError(f"{what} exited with {process.returncode}: {said}")
    try:
        return _ExecCredential.model_validate_json(output).status
    except ValidationError:
        raise KubernetesError(f"{what} did not print an ExecCredential") from None
