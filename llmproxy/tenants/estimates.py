"""Counts tokens without a tokenizer, for replies that report no usage. It learns from those that do."""

import string
from collections.abc import Sequence

from llmproxy.protocol.prompt import Prompt
from llmproxy.protocol.replies.facts import Usage
from llmproxy.protocol.replies.tally import OutputTally

# A prompt's tokens are taken to be a weighted sum of the features below. Each has the weight that is
# assumed at first, and the standard deviation of that weight among tokenizers and chat templates.
_PRIORS = (
    (0.22, 0.04),  # letters and spaces
    (1.0, 0.4),  # digits
    (0.55, 0.2),  # punctuation and line ends
    (0.35, 0.2),  # bytes outside ASCII
    (3.0, 2.0),  # messages
    (3.0, 10.0),  # 1 for a conversation, whose template opens the reply and may add a preamble
    (10.0, 15.0),  # 1 without a system prompt, for which many templates have one of their own
)
_CLASSES = (
    bytes(
        ord("d" if chr(byte) in string.digits else "p" if chr(byte) in string.punctuation + "\n" else "a")
        for byte in range(128)
    )
    + b"u" * 128
)
_TEXT_NOISE = 0.07  # Texts with equal features differ by about this share of their tokens.
_DRIFT = 0.002  # Each sample gives back this share of the first uncertainty, so learning never stops.
_OUTLIER = 3.0  # A sample counts as no more than this many standard deviations off.
# After the first replies only a few are learned from, which keeps the cost off most requests.
_LEARN_ALL_UNTIL = 64
_THEN_EVERY = 64
_MAX_KEYS = 256  # Further keys of a model are estimated by what all keys have taught.

# No tokenizer averages this many bytes for a token, so such events hold several.
_MERGED_EVENT_SIZE = 12
_SHORTEST_OUTPUT_SAMPLE = 32
_SMOOTHING = 0.1
# Until a reply has been timed, a model is taken to be as slow as a large one on a busy server.
_ASSUMED_PACE = 20.0


class PromptTokens:
    """The weights are fitted by a Kalman filter, which is least squares taken one sample at a time."""

    def __init__(self, weights: Sequence[float] = ()) -> None:
        self.samples = 0
        self._weights = list(weights) or [weight for weight, _ in _PRIORS]
        self._covariance = [
            [deviation**2 * (row == column) for column in range(len(_PRIORS))]
            for row, (_, deviation) in enumerate(_PRIORS)
        ]

    def fork(self) -> "PromptTokens":
        """The copy starts from the same weights, but is as ready to change them as a new one."""
        return PromptTokens(self._weights)

    def estimate(self, prompt: Prompt) -> int:
        return max(round(_dot(self._weights, _features(prompt))), 1)

    def observe(self, prompt: Prompt, tokens: int) -> None:
        self.samples += 1
        features = _features(prompt)
        expected = _dot(self._weights, features)
        spread = [_dot(row, features) for row in self._covariance]
        variance = _dot(spread, features) + (_TEXT_NOISE * expected) ** 2 + 1
        largest_error = _OUTLIER * variance**0.5
        error = min(max(tokens - expected, -largest_error), largest_error)
        for index, row in enumerate(self._covariance):
            gain = spread[index] / variance
            self._weights[index] = max(self._weights[index] + gain * error, 0)
            row[:] = [value - gain * other for value, other in zip(row, spread, strict=True)]
            row[index] += _DRIFT * max(_PRIORS[index][1] ** 2 - row[index], 0)


def _dot(these: Sequence[float], those: Sequence[float]) -> float:
    total = 0.0
    for this, that in zip(these, those, strict=True):
        total += this * that
    return total


def _features(prompt: Prompt) -> tuple[float, ...]:
    classes = prompt.sample.translate(_CLASSES)
    scale = prompt.size / (len(classes) or 1)
    digits = classes.count(b"d") * scale
    punctuation = classes.count(b"p") * scale
    non_ascii = classes.count(b"u") * scale
    letters = prompt.size - digits - punctuation - non_ascii
    is_conversation = prompt.messages > 0
    lacks_system = is_conversation and not prompt.has_system
    return letters, digits, punctuation, non_ascii, prompt.messages, is_conversation, lacks_system


class OutputTokens:
    """An engine sends an event for each token, unless it falls behind and merges some.

    The count of events is exact or too low, while a count from bytes is off by a tenth or more either way.
    So bytes decide only when the text shows that events were merged, or when there were no events.
    """

    def __init__(self) -> None:
        self._bytes_per_token = 4.0

    def estimate(self, tally: OutputTally) -> int:
        if not _was_merged(tally):
            return tally.events
        return max(round(tally.size / self._bytes_per_token), tally.words, tally.events, 1)

    def observe(self, size: int, tokens: int) -> None:
        if tokens >= _SHORTEST_OUTPUT_SAMPLE and tokens <= size <= _MERGED_EVENT_SIZE * tokens:
            self._bytes_per_token += (size / tokens - self._bytes_per_token) * _SMOOTHING


def _was_merged(tally: OutputTally) -> bool:
    return tally.words > tally.events or tally.size > _MERGED_EVENT_SIZE * tally.events


class ModelEstimates:
    """What is known of one model in one pool."""

    def __init__(self) -> None:
        self.output = OutputTokens()
        self.reports_cached = False  # Its engines have reported a cache hit.
        self.usual_output = 0.0  # Of the requests that set no limit on it.
        # The output tokens of one sequence for each second of its request, with its wait and its prefill.
        self.pace = 0.0
        self.next_count_at = 0.0  # Before then, its engines are not asked to count a prompt.
        self._reports = 0
        self._prompts = PromptTokens()
        # Teams write differently, and one that writes German must not raise the bill of one that does not.
        self._prompts_by_key: dict[str, PromptTokens] = {}

    def prompt_tokens(self, key: str, prompt: Prompt) -> int:
        return self._prompts_by_key.get(key, self._prompts).estimate(prompt)

    def is_new_to(self, key: str) -> bool:
        """Says whether the key's estimate still has much to learn."""
        if own := self._prompts_by_key.get(key):
            return own.samples < _LEARN_ALL_UNTIL
        return len(self._prompts_by_key) < _MAX_KEYS

    def observe(self, key: str, prompt: Prompt, tally: OutputTally, usage: Usage) -> None:
        """Learns from a reply that reported its usage."""
        if usage.cached:
            self.reports_cached = True
        self._reports += 1
        if self._reports <= _LEARN_ALL_UNTIL or not self._reports % _THEN_EVERY:
            self.output.observe(tally.size, usage.output)
            if prompt.plain:
                self.observe_prompt(key, prompt, usage.prompt)

    def observe_prompt(self, key: str, prompt: Prompt, tokens: int) -> None:
        if key and key not in self._prompts_by_key and len(self._prompts_by_key) < _MAX_KEYS:
            self._prompts_by_key[key] = self._prompts.fork()
        if own := self._prompts_by_key.get(key):
            own.observe(prompt, tokens)
        self._prompts.observe(prompt, tokens)

    def observe_pace(self, tokens: float, seconds: float) -> None:
        if tokens >= _SHORTEST_OUTPUT_SAMPLE and seconds > 0:
            self.pace += (tokens / seconds - self.pace) * (_SMOOTHING if self.pace else 1)

    def output_after(self, seconds: float) -> float:
        """Gives the tokens of one sequence, for an engine whose counters do not show its pace."""
        return seconds * self.pace if self.pace else max(seconds - 1, 0) * _ASSUMED_PACE

    def observe_unlimited_output(self, tokens: float) -> None:
        self.usual_output += (tokens - self.usual_output) * _SMOOTHING
