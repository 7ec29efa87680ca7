"""The URL of the shared store."""

from pydantic import SecretStr


def check_store_url(url: SecretStr) -> SecretStr:
    if not url.get_secret_value().startswith(("redis://", "rediss://")):
        raise ValueError("write redis://HOST:PORT or rediss://HOST:PORT")
    return url
