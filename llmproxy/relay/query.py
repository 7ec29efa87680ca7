"""The model of a GET, which has no body and so names it in its query string."""

from urllib.parse import quote, unquote_plus

from llmproxy.config.schema import ClientKey
from llmproxy.fleet.catalog import Catalog
from llmproxy.protocol.body import read_name
from llmproxy.protocol.errors import Refused


def model_in(query: str) -> str:
    """Of several the last counts, as it does for the back end."""
    values = [each.partition("=")[2] for each in query[1:].split("&") if _is_model(each)]
    return read_name(unquote_plus(values[-1]), "model") if values else ""


def with_model(query: str, model: str) -> str:
    """Changes the model if the query names one, and leaves the other parameters as they were written."""
    new = f"model={quote(model, safe='')}"
    return query[:1] + "&".join(new if _is_model(each) else each for each in query[1:].split("&"))


def implied_model(catalog: Catalog, key: ClientKey | None) -> str:
    """Gives the model for a GET that names none, if all that the key may use are in one pool.

    Any other choice would be a guess, and another model's voices or tokenizer would pass for right.
    """
    allowed = key.models if key else None
    if allowed is None and catalog.resolve(""):
        return ""
    names = list(catalog.entries(allowed))
    if len({found.pool.name for name in names if (found := catalog.resolve(name))}) == 1:
        return names[0]
    raise Refused(400, "model_required", f"{catalog.not_found('', allowed)} Add `?model=NAME` to the URL.")


def _is_model(parameter: str) -> bool:
    return unquote_plus(parameter.partition("=")[0]) == "model"
