"""A mock of the pod API over TLS, for the faults that a real server will not show on demand."""

import asyncio
import base64
import contextlib
import json
import ssl

import trustme
import yaml
from aiohttp import web


def pod(name, ip="10.0.0.1", ready=True, labels=None, **spec):
    return {
        "metadata": {"name": name, "labels": {"app": "vllm", **(labels or {})}},
        "spec": {"containers": [{"name": "vllm", "image": "vllm"}], **spec},
        "status": {"conditions": [{"type": "Ready", "status": str(ready)}], **({"podIP": ip} if ip else {})},
    }


def encoded(pem):
    return base64.b64encode(pem.bytes()).decode()


def write_kubeconfig(path, url, ca, user, namespace=None, **cluster):
    cluster = {"server": url, "certificate-authority-data": encoded(ca.cert_pem), **cluster}
    context = {"cluster": "test", "user": "test", **({"namespace": namespace} if namespace else {})}
    parts = {"cluster": cluster, "user": user, "context": context}
    document = {f"{kind}s": [{"name": "test", kind: body}] for kind, body in parts.items()}
    path.write_text(
        yaml.safe_dump({"apiVersion": "v1", "kind": "Config", "current-context": "test", **document})
    )
    return path


class MockKubernetes:
    """`pods` is what a list gives. A watch sends only what the test passes to `send`."""

    def __init__(self):
        self.ca = trustme.CA()
        self.token = "first"
        self.pods = []
        self.version = 1
        self.requests = []
        self.refuse = lambda query: None  # gives a status to answer with
        self.retry_after = None  # the header that goes with such a status
        self.port = self.url = None
        self._outbox = asyncio.Queue()

    @property
    def lists(self):
        return [each.query for each in self.requests if "watch" not in each.query]

    @property
    def watches(self):
        return [each.query for each in self.requests if "watch" in each.query]

    def send(self, kind, item):
        self.version += 1
        item = {**item, "metadata": {**item.get("metadata", {}), "resourceVersion": str(self.version)}}
        self.send_bytes(json.dumps({"type": kind, "object": item}).encode() + b"\n")

    def send_bytes(self, data):
        self._outbox.put_nowait(data)

    def end_watch(self, cut=False):
        self._outbox.put_nowait("cut" if cut else "end")

    async def handle(self, request):
        self.requests.append(request)
        known = request.headers.get("Authorization") == f"Bearer {self.token}"
        if status := self.refuse(request.query) if known else 401:
            body = {"kind": "Status", "code": status, "message": "refused"}
            headers = {} if self.retry_after is None else {"Retry-After": self.retry_after}
            return web.json_response(body, status=status, headers=headers)
        if "watch" in request.query:
            return await self._stream(request)
        start = int(request.query.get("continue", 0))
        end = start + int(request.query.get("limit", len(self.pods)))
        metadata = {
            "resourceVersion": str(self.version),
            "continue": str(end) if end < len(self.pods) else "",
        }
        return web.json_response({"metadata": metadata, "items": self.pods[start:end]})

    async def _stream(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        while isinstance(item := await self._outbox.get(), bytes):
            await response.write(item)
        if item == "cut":
            request.transport.abort()
        return response


@contextlib.asynccontextmanager
async def mock_kubernetes(host="127.0.0.1"):
    mock = MockKubernetes()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    mock.ca.issue_cert(host, "api.test").configure_cert(tls)
    app = web.Application()
    app.router.add_get("/api/v1/namespaces/{namespace}/pods", mock.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, 0, ssl_context=tls).start()
        mock.port = runner.addresses[0][1]
        mock.url = f"https://[{host}]:{mock.port}" if ":" in host else f"https://{host}:{mock.port}"
        yield mock
    finally:
        await runner.cleanup()
