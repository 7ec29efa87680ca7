"""Makes text from clients and back ends safe for logs and terminals."""


def printable(text: str) -> str:
    """Escapes control characters, so that the text can neither start a line nor drive a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
