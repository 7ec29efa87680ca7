"""The TLS settings of every connection that the proxy opens. They are the same on every Python."""

import ssl
from pathlib import Path


def client_context(authorities: Path | str | None = None) -> ssl.SSLContext:
    """Trusts the PEM file `authorities`, or else the system's. It reads files, so it blocks."""
    return _with_our_rules(ssl.create_default_context(cafile=authorities))


def client_context_for(certificates: str) -> ssl.SSLContext:
    """Trusts these PEM certificates, or the system's if there are none. It may read files, so it blocks."""
    return _with_our_rules(ssl.create_default_context(cadata=certificates or None))


def empty_client_context() -> ssl.SSLContext:
    """Trusts nobody until the caller loads authorities into it."""
    return _with_our_rules(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


def _with_our_rules(context: ssl.SSLContext) -> ssl.SSLContext:
    # Python 3.13 turns both flags on, and earlier versions neither. Strict checks refuse an authority that
    # lacks an extension such as key usage, as one from a plain `openssl req -x509` does.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # An intermediate authority that the operator names is trusted without its root, as curl and kubectl do.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
