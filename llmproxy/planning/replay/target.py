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
    is_listed: bool = True  # Some servers also answer to names that they do not list.


@dataclass(frozen=True)
class Target:
    """A trace's model or key number N gets the Nth of these, counting round."""

    url: str  # The part before `/v1`.
    models: Sequence[Model]
    keys: Sequence[str] = ("",)


async def find_targets(urls: Sequence[str], names: Sequence[str], keys: Sequence[str]) -> list[Target]:
    """Tries every address and key now, since a fault would otherwise show hours later. Raises `CommandError`.

    With no `names`, all addresses get one model if they have one in common, and otherwise each its first.
    """
    lists = [await _models_of(url, keys) for url in urls]
    in_common = [name for name in lists[0] if all(name in listed for listed in lists)]
    targets = []
    for url, listed in zip(urls, lists, strict=True):
        if not (chosen := names or in_common[:1] or list(listed)[:1]):
            raise CommandError(f"{url}/v1/models lists no model; check --url, or name one with --model")
        targets.append(Target(url, [listed.get(name, Model(name, is_listed=False)) for name in chosen], keys))
    return targets


async def _models_of(url: str, keys: Sequence[str]) -> dict[str, Model]:
    """A gateway lists only the models that a key may use."""
    models: dict[str, Model] = {}
    for number, key in enumerate(keys):
        models |= await _list_models(url, key, f"key {number}" if len(keys) > 1 else "the key")
    return models


async def _list_models(url: str, key: str, key_name: str) -> dict[str, Model]:
    try:
        async with new_session(_TIMEOUT) as http, http.get(f"{url}/v1/models", headers=bearer(key)) as reply:
            if reply.status == 401:
                cause = printable(await error_message(reply))
                fault = f"refuses {key_name}; check" if key else "needs a key; pass"
                raise CommandError(f"{url} {fault} --key. It said: {cause}")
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
