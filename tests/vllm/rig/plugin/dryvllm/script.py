"""What the pretend model says: a function of its context alone.

The prompt, up to the last assistant header, fixes one reply. If the context already ends with a beginning of
that reply, the rest follows, so an exact continuation equals the uncut reply. Any other context gets other
words, so a continuation that is wrong by one character shows.

The last user turn steers it: [[n=40]] words, [[think]] first, [[tool]] last, [[say:exact text]], and [[die]],
which crashes the engine at the tenth token. Temperature, penalties and grammars are ignored.
"""

import random
import re

HEADER = "<|im_start|>assistant\n"  # ChatML: SmolLM2 and Qwen.
NO_THINKING = "<think>\n\n</think>\n\n"  # A template adds this to the prompt to turn thinking off.
WORDS = "the a red blue old small river stone cloud horse garden window runs sees finds keeps near under"
CALL = '\n<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'


def words(seed: str, count: int) -> str:
    rng, choices = random.Random(seed), WORDS.split()
    picked = (rng.choice(choices) + (".\n" if i % 12 == 11 else " ") for i in range(count))
    return "".join(picked).rstrip(" .\n") + "."


def last_turn(context: str) -> str:
    return context.rpartition("<|im_start|>user")[2]


def rest_of_reply(context: str, salt: str = "") -> str:
    head, header, said = context.rpartition(HEADER)
    if not header:  # A bare completion: its prompt ends at the last "]]", if it has one.
        head, header, said = context.rpartition("]]") if "]]" in context else (context, "", "")
    if said.startswith(NO_THINKING):
        header, said = header + NO_THINKING, said.removeprefix(NO_THINKING)
    prompt = head + header
    turn = last_turn(prompt)
    count = int(found[1]) if (found := re.search(r"\[\[n=(\d+)]]", turn)) else 40
    reply = found[1] if (found := re.search(r"\[\[say:(.*?)]]", turn, re.S)) else words(salt + prompt, count)
    if "[[think]]" in turn and not prompt.endswith(NO_THINKING):
        reply = f"<think>\n{words('think' + salt + prompt, count)}\n</think>\n\n{reply}"
    if "[[tool]]" in turn:
        reply += CALL
    return reply[len(said) :] if reply.startswith(said) else " DIVERGED " + words(salt + context, count)
