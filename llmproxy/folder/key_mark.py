"""An empty file which says that this gateway has had keys from the admin API.

It is apart from the database, so that a gateway which cannot read its keys still knows not to start open.
"""

import asyncio
import os
from pathlib import Path

_NAME = "has-keys"


async def is_marked(folder: Path) -> bool | None:
    """None if the folder is there, or may be, but we cannot look into it."""
    try:
        await asyncio.to_thread(os.stat, folder / _NAME)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return None
    return True


async def mark(folder: Path) -> None:
    """Raises OSError."""
    await asyncio.to_thread((folder / _NAME).touch, 0o600)
