"""Checks the first text of a continuation, so that nothing is lost or repeated where the two parts meet."""

from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle

_COMPARED = 32  # This many characters tell a reply that starts over from one that goes on.


def split_last_word(text: str) -> tuple[str, str]:
    """With `stop` an engine withholds its last characters, so the text may end inside a token.

    The second part is the last word and the space around it, which the next server must write again.
    """
    words = text.rsplit(None, 1)
    start = len(words[0]) if len(words) == 2 else 0
    return text[:start], text[start:]


class Seam:
    def __init__(self, prefix: str, overlap: str, may_start_over: bool) -> None:
        """The server was given `prefix`. The client has that and `overlap`."""
        self._prefix = prefix
        self._overlap = overlap
        self._opening = prefix[:_COMPARED] if may_start_over and not overlap else ""
        self._withheld = ""
        self._is_passed = False

    def take(self, text: str) -> str:
        """Gives the text that the client gets for this one."""
        if self._is_passed or not text:
            return text
        if len(self._prefix) >= _COMPARED and self._prefix in text:
            # This is how an engine leaks the prompt when it cannot decode the end of it.
            raise NotResumable(Obstacle.MISMATCH, "the server repeated its prompt")
        seen = self._withheld = self._withheld + text
        if self._opening and seen.lstrip().startswith(self._opening.lstrip() or self._opening):
            raise NotResumable(Obstacle.MISMATCH, "the server started the reply over")
        expected = self._overlap or self._opening
        if len(seen) < len(expected) and expected.startswith(seen):
            return ""
        if not seen.startswith(self._overlap):
            raise _other_word()
        self._is_passed = True
        return seen.removeprefix(self._overlap)

    def end(self) -> str:
        """Gives what is still withheld when the text ends."""
        if self._is_passed:
            return ""
        if self._overlap:
            raise _other_word()
        self._is_passed = True
        return self._withheld


def _other_word() -> NotResumable:
    return NotResumable(Obstacle.MISMATCH, "the server did not write the last word again")
