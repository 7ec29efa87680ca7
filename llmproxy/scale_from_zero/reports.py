"""What a replica tells the others of its pools that scale from zero: format 1, as in docs/replicas.md."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from llmproxy.scale_from_zero.phases import Phase

_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Report(BaseModel):
    """One pool on one replica. Demand is the replica's own, or it would echo between them for ever."""

    phase: Phase
    acting: bool = False  # its activator is running
    waiting: bool = False  # requests wait for the pool
    busy: bool = False
    unused_for: _Seconds = 0
    drain: str = ""  # names the drain that it leads; or that it follows, once it has nothing in flight
    lingering: bool = False  # endpoints still answer after `down`
    failure: str = ""  # why `up` failed
    retry_in: _Seconds = 0


class Notice(BaseModel):
    v: Literal[1]
    since: int  # the lowest leads
    pools: dict[str, Report]
