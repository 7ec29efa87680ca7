"""Checks the first output of a continuation, so that nothing is lost or repeated where the two parts meet."""

from collections.abc import Iterable

from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle

_COMPARED = 32  # This many characters tell a reply that starts over from one that goes on.


class OtherOverlap(NotResumable):
    """The model did not write the end of the delivered text again. Sampled once more, it may."""

    def __init__(self) -> None:
        super().__init__(Obstacle.MISMATCH, "the server did not write the end of the delivered text again")


def back_up(text: str, stops: Iterable[str]) -> str:
    """Gives the part of `text` that a request with `stop` can go on from.

    An engine withholds its last characters for `stop`, so the last word may end inside a token. And it looks
    for a stop string only in its own output, which must therefore hold any that the text has begun.
    """
    end = len(text)
    for stop in stops:
        starts = range(max(len(text) - len(stop), 0), end)
        end = next((start for start in starts if stop.startswith(text[start:])), end)
    words = text[: end + 1].rsplit(None, 1)
    return words[0] if len(words) == 2 else ""


class Seam:
    def __init__(self, given: str, delivered: str, may_start_over: bool = False) -> None:
        """The server's prompt ends in `given`, and the client has `delivered`. One begins with the other."""
        self._overlap = delivered[len(given) :]  # The server must write this again.
        self._given = given
        self._missing = given[len(delivered) :]  # The template wrote this for the model.
        self._opening = given[:_COMPARED].lstrip() if may_start_over and not self._overlap else ""
        self._withheld = ""
        self._is_passed = False

    @property
    def awaits_overlap(self) -> bool:
        return bool(self._overlap) and not self._is_passed

    def take(self, text: str) -> str:
        """Gives the text that the client gets for this one."""
        if self._is_passed or not text:
            return text
        if len(self._given) >= _COMPARED and self._given in text:
            # This is how an engine leaks the prompt when it cannot decode the end of it.
            raise NotResumable(Obstacle.MISMATCH, "the server repeated its prompt")
        seen = self._withheld = self._withheld + text
        if self._opening and seen.lstrip().startswith(self._opening):
            raise NotResumable(Obstacle.MISMATCH, "the server started the reply over")
        expected = self._overlap or self._opening
        if len(seen) < len(expected) and expected.startswith(seen):
            return ""
        return self.end()

    def end(self) -> str:
        """Gives what is still withheld when the text ends."""
        if self._is_passed:
            return ""
        if not self._withheld.startswith(self._overlap):
            raise OtherOverlap
        self._is_passed = True
        return self._missing + self._withheld.removeprefix(self._overlap)
