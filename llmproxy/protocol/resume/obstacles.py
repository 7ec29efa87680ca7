"""Why a stream cannot be resumed."""

from enum import StrEnum

IDS_FLAG = "--enable-prompt-token-ids"
# This is the problem of an endpoint that could not take a stream over for lack of the flag.
IDS_ADVICE = (
    "It ignores a prompt's token ids, so it cannot take over a stream that is cut inside its reasoning, or "
    f"one that its chat template would change. Start vLLM with {IDS_FLAG}, if all "
    "who can reach it may bypass the template."
)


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
    NEEDS_FLAG = "needs_flag"
    UNSUPPORTED = "unsupported"
    MISMATCH = "mismatch"


class NotResumable(Exception):
    """`detail` is for operators, so it never quotes a prompt or a reply."""

    def __init__(self, obstacle: Obstacle, detail: str) -> None:
        super().__init__(obstacle, detail)
        self.obstacle = obstacle
        self.detail = detail
