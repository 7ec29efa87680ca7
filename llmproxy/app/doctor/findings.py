"""What a check has found. Each finding is one line of the doctor's report."""

from enum import StrEnum
from typing import NamedTuple


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"  # Requests are served, though less well than they could be.
    FAULT = "fault"


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str  # Unless all is well, it gives the cause and the cure. It holds no secret.
