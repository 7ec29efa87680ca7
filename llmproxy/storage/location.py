"""Where the data folder is."""

from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from llmproxy.config.schema import Config

_WITHOUT_A_HOME = Path("/var/lib/llmproxy")


def data_folder(config: Config) -> Path | None:
    """None keeps all in memory. So does port 0 by default, since no later run could claim its folder."""
    if isinstance(config.data_dir, Path):
        return config.data_dir
    if config.data_dir == "none" or config.listen.port == 0:
        return None
    with suppress(RuntimeError):  # Some versions raise it for a user without a home, and some give `~`.
        if (state := user_state_path("llmproxy")).is_absolute():
            return state / str(config.listen.port)
    return _WITHOUT_A_HOME / str(config.listen.port)
