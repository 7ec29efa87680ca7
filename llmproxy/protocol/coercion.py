"""Reads a request's values as vLLM does. It uses pydantic, which takes more than JSON's own types."""

from pydantic import TypeAdapter, ValidationError

_INTEGER = TypeAdapter(int)


def as_integer(value: object) -> int | None:
    """It also takes "-5", -5.0 and true."""
    if value is None:
        return None
    try:
        return _INTEGER.validate_python(value)
    except ValidationError:
        return None


def is_true(value: object) -> bool:
    """It also takes numbers and words."""
    return not isinstance(value, (list, dict)) and str(value).lower() in (
        "true",
        "1",
        "1.0",
        "t",
        "y",
        "yes",
        "on",
    )
