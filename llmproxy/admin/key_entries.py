"""A client key as the admin API takes it, and as it is kept."""

import time
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from llmproxy.admin.bodies import read_object
from llmproxy.config.errors import ConfigError, validate
from llmproxy.config.schema import ClientKey
from llmproxy.config.values import Context, parse_duration
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.telemetry.printable import printable

MAX_ENTRY_BYTES = 16 * 1024
_MAX_NAME = 128
_LATEST = 2.0**37  # This is in the year 6325.
_Moment = Annotated[float, Field(ge=0, le=_LATEST)]


class IssuedKey(BaseModel):
    """A key that the admin API has made. Its times are in Unix time."""

    entry: ClientKey  # It has the key's digest, and never the key.
    created: _Moment
    expires: _Moment | None = None
    revoked: _Moment | None = None

    def works_at(self, now: float) -> bool:
        return self.revoked is None and (self.expires is None or now < self.expires)

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def describe(self) -> dict[str, Any]:
        return {**self._description, "expired": self.expires is not None and self.expires <= time.time()}

    @cached_property
    def _description(self) -> dict[str, Any]:
        """The dashboard asks for every key's each second."""
        return {
            **self.entry.model_dump(mode="json", exclude={"key", "key_sha256"}),
            "models": None if self.entry.models is None else sorted(self.entry.models),
            "created": _timestamp(self.created),
            "expires": self.expires and _timestamp(self.expires),
        }


def read_key_entry(body: bytes, digest: str) -> IssuedKey:
    """Reads what the config has for a key, less the secret, and with an optional `expires`."""
    fields = read_object(body, '{"name": "team-a"}')
    if "key" in fields or "key_sha256" in fields:
        raise _invalid("The gateway makes the secret; leave out `key` and `key_sha256`.")
    expires = fields.pop("expires", None)
    try:
        entry = validate(ClientKey, {**fields, "key_sha256": digest}, Context(Path()))
    except ConfigError as error:
        raise _invalid(printable("; ".join(str(error).splitlines()))) from None
    if entry.name != entry.name.strip() or not entry.name.isprintable() or len(entry.name) > _MAX_NAME:
        raise _invalid(f"name: write up to {_MAX_NAME} printable characters, with no space at either end.")
    if (entry.max_concurrent or 0) >= 2**53:
        raise _invalid("max_concurrent: that is too many; leave it out for no limit.")
    now = time.time()
    return IssuedKey(entry=entry, created=now, expires=None if expires is None else _expiry(expires, now))


def _expiry(given: object, now: float) -> float:
    """Reads a duration, or a date or time that is in UTC unless it says otherwise."""
    try:
        if isinstance(given, str) and given[4:5] == "-":
            date = datetime.fromisoformat(given)
            moment = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
        elif isinstance(given, str):
            moment = now + parse_duration(given)
        else:
            moment = 0  # A bare number could be meant as seconds from now or as Unix time.
    except (ValueError, OverflowError):
        moment = 0
    if not now < moment <= _LATEST:
        raise _invalid(
            f'expires: {quoted(str(given))} is not a time to come; write a duration or a date, such as "30d" '
            'or "2030-03-01".'
        )
    return moment


def _invalid(message: str) -> Refused:
    return Refused(400, "invalid_key_entry", message)


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
