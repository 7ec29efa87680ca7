"""The certificate that clients are shown."""

import ssl
from typing import Any

from llmproxy.config.errors import ConfigError
from llmproxy.config.schema import Tls
from llmproxy.relay.listener import HEAD_TIMEOUT


def load_certificate(files: Tls) -> ssl.SSLContext:
    """It reads files, so it blocks."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # The empty password keeps OpenSSL from prompting for one.
        context.load_cert_chain(files.cert, files.key, password=b"")
    except OSError as error:
        fix = "name a PEM certificate and its unencrypted key"
        raise ConfigError(f"cannot load {files.cert} and {files.key} ({error.strerror}); {fix}") from None
    return context


class Certificate:
    """A listener keeps its first TLS context, so a reloaded one is swapped in at each handshake."""

    def __init__(self) -> None:
        self.context: ssl.SSLContext | None = None  # The first one, for the listener. None means plain HTTP.
        self._latest: ssl.SSLContext | None = None

    @property
    def listener_options(self) -> dict[str, Any]:
        """A handshake gets no longer than a request's head, since it too holds a descriptor."""
        return {"ssl": self.context, "ssl_handshake_timeout": HEAD_TIMEOUT} if self.context else {}

    def use(self, context: ssl.SSLContext) -> None:
        self._latest = context
        if self.context is None:
            self.context = context
            context.sni_callback = self._swap_in

    def _swap_in(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        if self._latest:
            connection.context = self._latest
