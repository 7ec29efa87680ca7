"""The model of a GET, which has no body and so names it in its query string."""

from urllib.parse import quote, unquote_plus

from llmproxy.protocol.body import read_name


def model_in(query: str) -> str:
    """Of several the last counts, as it does for the back end."""
    values = [each.partition("=")[2] for each in query[1:].split("&") if _is_model(each)]
    return read_name(unquote_plus(values[-1]), "model") if values else ""


def with_model(query: str, model: str) -> str:
    """Changes the model if the query names one, and leaves the other parameters as they were written."""
    new = f"model={quote(model, safe='')}"
    return query[:1] + "&".join(new if _is_model(each) else each for each in query[1:].split("&"))


def _is_model(parameter: str) -> bool:
    return unquote_plus(parameter.partition("=")[0]) == "model"
