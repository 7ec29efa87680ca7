"""What a replica tells the others about keys with limits, as docs/replicas.md gives it."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Owed = Annotated[float, Field(allow_inf_nan=False)]
_Spent = Annotated[float, Field(ge=0, allow_inf_nan=False)]

# For each budget: the limit, what is owed, and what the sender has charged since its last report.
BudgetRows = dict[str, tuple[_Count, _Owed, _Spent]]
# The sender's running requests, and the requests and tokens that they have reserved.
HeldRow = tuple[_Count, _Count, _Count]


class Report(BaseModel):
    v: Literal[1]
    at: _Count  # In microseconds, on a clock that all replicas share.
    number: _Count  # It rises with each report of one sender.
    whole: bool  # The sender holds nothing of the keys that are left out.
    leaving: bool
    keys: dict[str, tuple[HeldRow, BudgetRows]]
    is_copy: bool = False  # A worker has sent the same report through the store.
