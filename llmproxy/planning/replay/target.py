"""The address that a trace is sent to, and what its list of models says of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
import orjson

from llmproxy.errors import CommandError
from llmproxy.planning.replay.client import bearer, error_message, new_session
from llmproxy.protocol.replies.facts import as_object
from llmproxy.telemetry.printable import printable

_TIMEOUT = 30.0


@dataclass(frozen=True)
class Model:
    name: str
    context: int | None = None  # In tokens, if the server says.


@dataclass(frozen=True)
class Target:
    """A trace's model or key number N gets the Nth of these, counting round."""

    url: str  # The part before `/v1`.
    models: Sequence[Model]
    keys: Sequence[str] = ("",)


async def find_target(url: str, names: Sequence[str], keys: Sequence[str]) -> Target:
    """With no `names`, it takes the first model that is listed. Raises `CommandError`."""
    listed = await _list_models(url, keys[0])
    if not (names or listed):
        raise CommandError(f"{url}/v1/models lists no model; check --url, or name one with --model")
    return Target(url, [listed.get(name, Model(name)) for name in names or list(listed)[:1]], keys)


async def _list_models(url: str, key: str) -> dict[str, Model]:
    try:
        async with new_session(_TIMEOUT) as http, http.get(f"{url}/v1/models", headers=bearer(key)) as reply:
            if reply.status == 401:
                cause = printable(await error_message(reply))
                raise CommandError(f"{url} needs a valid key; pass --key. It said: {cause}")
            entries = as_object(orjson.loads(await reply.read())).get("data")
    except orjson.JSONDecodeError:
        return {}
    except (aiohttp.ClientError, OSError) as error:
        raise CommandError(f"cannot reach {url}: {str(error) or 'it timed out'}") from None
    models = {}
    for entry in map(as_object, entries if isinstance(entries, list) else ()):
        name, context = entry.get("id"), entry.get("max_model_len")
        if isinstance(name, str):
            models[name] = Model(name, context if isinstance(context, int) and context > 0 else None)
    return models
