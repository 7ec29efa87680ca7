"""Records what release 0.1.0 offers and stores, into `fixtures/`. The tests here hold the product to it.

The fixtures are never edited by hand. To record more, add a sample or a probe, and run this from the
project's root, with the development tools installed and valkey-server on PATH:

    git worktree add ../llmproxy-0.1.0 6c1d576
    python -m tests.released.generate ../llmproxy-0.1.0

Each run changes the timestamps, random ids and chosen endpoints in `state.json`, and nothing else.
"""

import asyncio
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from tests.released.recorded import FIXTURES


def documented_members(checkout):
    """Reads the table of the public surface in the release's own docs."""
    table = (checkout / "docs/plugins.md").read_text("utf-8").partition("## The public surface")[2]
    rows = re.findall(r"^\| `(\w+)` \| (.*) \|$", table, re.MULTILINE)
    return {name: re.findall(r"`(\w+)", members) for name, members in rows}


def save(name, content):
    (FIXTURES / f"{name}.json").write_text(json.dumps(content, indent=1, sort_keys=True) + "\n")


async def record(checkout, scratch):
    # These imports must wait until the checkout is first on the path.
    import llmproxy
    from tests.released import declarations, formats, state, traffic

    assert Path(llmproxy.__file__).is_relative_to(checkout), f"imported {llmproxy.__file__}"
    assert set(declarations.VARIABLES) == declarations.variable_names()
    save("declarations", {**declarations.survey(scratch), "plugin_members": documented_members(checkout)})
    save("formats", formats.survey(scratch))
    save("traffic", await traffic.survey(scratch))
    save("state", await state.record(scratch))


def main():
    checkout = Path(sys.argv[1]).resolve()
    sys.path.insert(0, str(checkout))
    os.chdir(checkout)  # `python -m llmproxy` runs the package in the working directory.
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(record(checkout, Path(scratch)))


if __name__ == "__main__":
    main()
