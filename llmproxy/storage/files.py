"""The database as a file: making it, finding it sound, and saying what is wrong with it."""

import errno
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryFile

from llmproxy.storage.schema import ForeignDatabase, version_of

FILE_NAME = "llmproxy.db"
_MAGIC = b"SQLite format 3\0"
# Checking a larger database would delay the start. Damage to one is found when it is met.
_MAX_CHECKED = 64 * 2**20
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Damaged(Exception):
    pass


FAULTS = (OSError, sqlite3.Error, ForeignDatabase, Damaged)


def create(folder: Path) -> None:
    """Makes the folder and an empty file, both private. SQLite gives its other files that one's mode."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not any(folder.iterdir()):  # A folder with other things in it is not ours to close.
        with suppress(PermissionError):
            folder.chmod(0o700)
    with suppress(FileExistsError):
        os.close(os.open(folder / FILE_NAME, os.O_CREAT | os.O_EXCL, 0o600))


def check(path: Path) -> None:
    """Raises one of FAULTS unless we may write to this database. It leaves the file as it is."""
    with path.open("rb") as file:
        # SQLite would not notice this while its log has a copy of the first page.
        if file.read(len(_MAGIC)) not in (b"", _MAGIC):
            raise Damaged("it is not a database")
    # SQLite would open such a file for reading, and keep it so after the operator has fixed it.
    for each in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
        if not os.access(each, os.W_OK) and each.exists():
            raise PermissionError(errno.EACCES, f"{each.name} is read-only")
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        try:
            version_of(db)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_READONLY_ROLLBACK:
                return  # A process was killed while it made the database, and only a writer can undo that.
            raise
        if path.stat().st_size <= _MAX_CHECKED and db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise Damaged("it fails SQLite's check")


def open_read_only(path: Path) -> sqlite3.Connection:
    """Needs no room and no right to write, unlike a plain `mode=ro`. Use it for one transaction only."""
    log = Path(f"{path}-wal")
    # `immutable` ignores the log, which after a SIGKILL has the latest changes, such as a revocation.
    option = "readonly_shm" if log.exists() and log.stat().st_size else "immutable"
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&{option}=1", uri=True, isolation_level=None)


def examine(folder: Path) -> str:
    """Gives what would keep a gateway from using the folder, or nothing. It makes no folder or database."""
    try:
        if (path := folder / FILE_NAME).exists():
            check(path)
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        with TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(bytes(4096))
    except FAULTS as error:
        return describe(folder, error)
    return ""


def is_damage(error: Exception) -> bool:
    return isinstance(error, Damaged) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE_CODES


def describe(folder: Path | None, error: Exception) -> str:
    """Gives the cause and the cure."""
    if folder is None:
        return f"The records in memory cannot be used: {error}."
    if is_damage(error):
        return (
            f"The database {folder / FILE_NAME} is damaged ({error}), so nothing is saved, and it is left "
            "as it is. Stop the gateway, and restore a backup or move the database away."
        )
    if isinstance(error, ForeignDatabase):
        return (
            f"The database {folder / FILE_NAME} is refused, because {error}. Nothing is saved, and it is "
            "left as it is. Run the program that wrote it, or set another data_dir."
        )
    cause = error.strerror if isinstance(error, OSError) else error
    return (
        f"The data folder {folder} cannot be written ({cause}), so a restart would lose what is new. "
        "Check its permissions and its free space, or set another data_dir."
    )
