import gzip
import json

import pytest

from llmproxy.errors import CommandError
from llmproxy.planning.trace import Line, previous_turns, read_trace


def line(timestamp=0, **more):
    return json.dumps(
        {"timestamp": timestamp, "input_length": 600, "output_length": 5, "hash_ids": [1, 2]} | more
    )


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path)

    return read


TWO = f"{line(1500)}\n{line(1000, unknown=1)}\n"


@pytest.mark.parametrize(
    "content",
    [
        TWO,
        TWO.rstrip(),
        TWO.replace("\n", "\r\n\r\n"),
        TWO.encode("utf-8-sig"),
        TWO.encode("utf-16"),
        gzip.compress(TWO.encode(), mtime=0),
        TWO + line()[:30],
        TWO + "\0" * 100,
    ],
    ids=["plain", "no last newline", "blank lines", "bom", "utf-16", "gzip", "torn", "zeros"],
)
def test_a_trace_is_read_as_people_save_it_and_put_in_order(read, content):
    assert read(content) == [Line(0, 600, 5, (1, 2)), Line(500, 600, 5, (1, 2))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no requests"),
        ("hello", "line 1: is not a JSON object"),
        (f"{line()}\n\n{line()[:30]}\n{line()}\n", "line 3: is not a JSON object"),
        (f"[{line()}]\n", "line 1: is not a JSON object"),
        (f'{line()}\n{{"timestamp": 1}}', "line 2: lacks `input_length`"),
        (line(input_length=0), "line 1: `input_length`: input should be greater than 0"),
        (line(hash_ids=["a"]), "line 1: `hash_ids`"),
        (line(float("nan")), "line 1: `timestamp`"),
        (gzip.compress(TWO.encode(), mtime=0)[:-12], "cannot read"),
    ],
    ids=range(9),
)
def test_a_fault_is_named_with_its_line(read, content, message):
    with pytest.raises(CommandError, match=message):
        read(content)


def test_runs_follow_each_other_and_share_nothing(read):
    runs = [line(50, run=7, conversation=0, total_ms=100), line(9, run=3, conversation=0, shared_id=2)]
    first, second = read("\n".join(runs))
    assert (first.timestamp, second.timestamp) == (0, 100)
    assert (first.hash_ids, second.hash_ids, second.shared_id) == ((1, 2), (3, 4), 4)
    assert first.conversation != second.conversation


def test_a_turn_waits_only_for_one_that_had_ended(read):
    lines = [
        line(0, conversation=1, total_ms=100),
        line(50, conversation=1, total_ms=500),
        line(60),
        line(200, conversation=1, total_ms=10),
        line(600, conversation=1, total_ms=10),
        line(700, session_id="a"),
        line(700, session_id="a"),
    ]
    assert previous_turns(read("\n".join(lines))) == [None, None, None, 0, 1, None, 5]
