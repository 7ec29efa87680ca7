"""Reads traces in Mooncake's format: a JSON object a line, whose prompt is a list of block ids."""

import gzip
import zlib
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from benchmarks.processes import BenchmarkError
from benchmarks.randomness import TrafficRandom
from benchmarks.workloads import Call, Scale, Workload
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.tokens import TOKEN_BYTES

_BLOCK_TOKENS = 512
_MAX_REPLY = 4096
# Longer requests are clipped to what the simulated servers accept.
_MAX_PROMPT_BLOCKS = (SimSettings.max_model_len - _MAX_REPLY) // _BLOCK_TOKENS - 1


class _Record(BaseModel):
    milliseconds: float = Field(alias="timestamp", allow_inf_nan=False)
    input_length: int = Field(gt=0)
    output_length: int = Field(ge=0)
    hash_ids: list[int] = Field(min_length=1)


def read_trace(path: Path, scale: Scale) -> Workload:
    """Takes the trace's first `scale.seconds`, after `scale.load` has divided its times."""
    records = sorted(_records(path), key=lambda record: record.milliseconds)
    if not records:
        raise BenchmarkError(f"{path} has no requests")
    rng = TrafficRandom(scale.seed)
    blocks: defaultdict[int, str] = defaultdict(lambda: rng.text(_BLOCK_TOKENS))
    calls = []
    for record in records:
        at = (record.milliseconds - records[0].milliseconds) / 1000 / scale.load
        if at >= scale.seconds:
            break
        count = min(-(-record.input_length // _BLOCK_TOKENS), _MAX_PROMPT_BLOCKS)
        *whole, last = (blocks[block] for block in record.hash_ids[:count])
        last = last[: (record.input_length - len(whole) * _BLOCK_TOKENS) * TOKEN_BYTES]
        calls.append(Call(at, (("user", *whole, last),), max(1, min(record.output_length, _MAX_REPLY))))
    return Workload(path.name.removesuffix(".gz").removesuffix(".jsonl"), [1] * scale.servers, calls)


def _records(path: Path) -> list[_Record]:
    records = []
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    records.append(_record(line, f"{path}, line {number}"))
    except (OSError, EOFError, zlib.error) as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from None
    return records


def _record(line: bytes, place: str) -> _Record:
    try:
        return _Record.model_validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        raise BenchmarkError(": ".join([place, *map(str, first["loc"]), first["msg"]])) from None
