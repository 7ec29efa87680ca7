"""What a replica tells the others about its pools that scale from zero.

The field names are those of format 1 in docs/store-format.md, so they cannot change.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from llmproxy.scale_from_zero.phases import Phase

_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class PoolReport(BaseModel):
    """One pool as one replica sees it.

    A replica reports only its own demand. If it passed on the others', that would echo between them for ever.
    """

    phase: Phase
    acting: bool = False  # Its activator is running.
    waiting: bool = False  # Requests are waiting for the pool to wake.
    busy: bool = False  # Requests are queued or in flight.
    unused_for: _Seconds = 0
    # The leader gives each drain a random id. A follower repeats it once it has nothing in flight.
    drain: str = ""
    lingering: bool = False  # Endpoints still answer after `down`.
    failure: str = ""  # Why `up` failed.
    retry_in: _Seconds = 0  # What is left of the back-off after that failure.


class Heartbeat(BaseModel):
    v: Literal[1]
    since: int  # From when the replica has been in touch with the store. The earliest one leads.
    pools: dict[str, PoolReport]
