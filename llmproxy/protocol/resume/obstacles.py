"""Why a stream cannot be resumed."""

from enum import StrEnum


class Obstacle(StrEnum):
    """The values are metric labels."""

    DISABLED = "disabled"
    # The request.
    SEVERAL_CHOICES = "several_choices"
    STRUCTURED_OUTPUT = "structured_output"
    MEDIA = "media"
    PARAMETER = "parameter"
    NEEDS_OPT_IN = "needs_opt_in"
    # What was delivered.
    TOOL_CALL = "tool_call"
    REASONING = "reasoning"
    NOT_PLAIN_TEXT = "not_plain_text"
    MEMORY = "memory"
    # The servers.
    ATTEMPTS = "attempts"
    NO_ENDPOINT = "no_endpoint"
    OTHER_WEIGHTS = "other_weights"
    UNSUPPORTED = "unsupported"
    MISMATCH = "mismatch"


class NotResumable(Exception):
    """`detail` is for operators, so it never quotes a prompt or a reply."""

    def __init__(self, obstacle: Obstacle, detail: str) -> None:
        super().__init__(obstacle, detail)
        self.obstacle = obstacle
        self.detail = detail
