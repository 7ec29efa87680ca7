"""gzip and deflate, decoded with a bound on the result."""

import zlib

CODINGS = ("gzip", "x-gzip", "deflate")
_ANY_HEADER = zlib.MAX_WBITS | 32  # With this flag zlib accepts both a gzip and a zlib header.
# zlib copies what follows a gzip member, so countless tiny members would take quadratic time.
_MAX_MEMBERS = 64


class TooLarge(ValueError):
    """The decoded data would pass the limit."""


class Decoder:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_ANY_HEADER)
        self._members = 1
        self.unfinished = False  # Whether the data so far stops inside a member.

    def decode(self, data: bytes, limit: int) -> bytes:
        """Raises TooLarge past `limit` bytes, and ValueError for what is not gzip or deflate."""
        pieces = []
        while data:
            if self._member.eof:
                self._member = zlib.decompressobj(_ANY_HEADER)
                self._members += 1
                if self._members > _MAX_MEMBERS:
                    raise ValueError("too many gzip members")
            try:
                pieces.append(self._member.decompress(data, limit + 1))
            except zlib.error as error:
                raise ValueError(str(error)) from None
            limit -= len(pieces[-1])
            if limit < 0:
                raise TooLarge
            data = self._member.unused_data
            self.unfinished = not self._member.eof
        return b"".join(pieces)


def decode_whole(data: bytes, limit: int) -> bytes:
    """As `Decoder.decode`, for data that must be complete."""
    decoder = Decoder()
    decoded = decoder.decode(data, limit)
    if decoder.unfinished:
        raise ValueError("the data ends too early")
    return decoded
