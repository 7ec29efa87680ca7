def printable(text: str) -> str:
    """Names from clients and back ends can neither start a line nor drive a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
